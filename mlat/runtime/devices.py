"""Select the torch device."""

import re

import torch

from mlat.errors import MlatError, create_unknown_error


def _has_kernels(index: int) -> bool:
    """Return whether this build of PyTorch has code that runs on GPU `index`."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(index)
    for kind, major, minor, suffix in targets:
        target = (int(major), int(minor))
        # Plain PTX runs on every later GPU, a binary within its major version, and `a` on one.
        is_portable = (kind, suffix) == ("compute", "") or target[0] == capability[0]
        if target == capability or (target < capability and is_portable and suffix != "a"):
            return True
    return not targets  # ROCm names its targets otherwise.


def choose_device(name: str | torch.device) -> torch.device:
    """Return the device for auto, cpu, cuda or cuda:N. auto prefers a supported GPU."""
    name = str(name)
    if name == "auto":
        indices = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        supported_indices = list(filter(_has_kernels, indices))
        if not supported_indices:
            return torch.device("cpu")
        name = (
            "cuda"
            if torch.cuda.current_device() in supported_indices
            else f"cuda:{supported_indices[0]}"
        )
    kind, _, index = name.partition(":")
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise create_unknown_error("device", name, ["auto", "cpu", "cuda", "cuda:N"])
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        gpu_count = torch.cuda.device_count()
        raise MlatError(
            f'There is no device {name}: PyTorch sees {gpu_count} GPUs. Use `device="cpu"`.'
        )
    # The current GPU is a setting of each thread, so the device must name it.
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)
    if kind == "cuda" and not _has_kernels(device.index):
        raise MlatError(
            f"This build of PyTorch has no kernels for the GPU {device}. Install a build that "
            'supports it, or use `device="cpu"`.'
        )
    return device
