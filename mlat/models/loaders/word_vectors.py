"""Read ML-GCN's word vectors from a NumPy file or a pickle, without running pickled code."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlat.errors import MlatError, get_first_line
from mlat.models.loaders.unpickling import read_pickled_array


def read_word_vectors(path: Path) -> Tensor:
    """Return the float32 array in `path`, a .npy file or a pickle."""
    is_numpy_file = path.suffix.lower() == ".npy"
    try:
        array = np.load(path, allow_pickle=False) if is_numpy_file else read_pickled_array(path)
        return torch.from_numpy(np.array(array, dtype=np.float32))
    except Exception as error:  # Unpickling a damaged file may raise any exception type.
        raise MlatError(
            f"Can't read `word_vectors` from {path}: {get_first_line(error)}. Give ML-GCN's .pkl "
            "file, or a .npy file with one row per label."
        ) from error
