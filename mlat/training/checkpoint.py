"""Save the training state, so that an interrupted job can resume."""

import glob
import logging
import time
from io import BytesIO
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from torch import nn

from mlat.artifacts.filesystem import write_file_atomically
from mlat.errors import MlatError
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext

logger = logging.getLogger(__name__)

# A save takes longer than a training step, so saves are rate-limited.
MIN_SAVE_INTERVAL_SECONDS = 15
MAX_SAVE_TIME_FRACTION = 0.02


def log_resumption(finished_epochs: int, step: int) -> None:
    position = f"step {step} of epoch {finished_epochs + 1}" if step else f"epoch {finished_epochs}"
    logger.info(f"Resuming after {position}.")


class Checkpoint:
    """The state file of the job that writes `output`. Only rank 0 accesses it."""

    def __init__(
        self, output: Path, job_digest: str, distributed: DistributedContext = SINGLE_PROCESS
    ) -> None:
        self._distributed = distributed
        self.path = output.with_name(f"{output.name}.{job_digest[:10]}.partial")
        self._next_save_time = time.monotonic() + MIN_SAVE_INTERVAL_SECONDS

    def has_file(self) -> bool:
        return self._distributed.broadcast_from_rank_zero(self.path.exists)

    def restore_state(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Restore `network` and `optimizer`, and return the `state` given to `save_state`."""
        buffer = BytesIO(self._distributed.broadcast_from_rank_zero(self.path.read_bytes))
        try:
            state: dict[str, Any] = torch.load(buffer, "cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, UnpicklingError) as error:
            raise MlatError(f"{self.path} is damaged. Delete it to start again.") from error
        network.load_state_dict(state.pop("network"))
        optimizer.load_state_dict(state.pop("optimizer"))
        return state

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save_time

    def save_state(
        self, state: dict[str, Any], network: nn.Module, optimizer: torch.optim.Optimizer
    ) -> None:
        start = time.monotonic()
        if self._distributed.rank == 0:
            buffer = BytesIO()  # With a file, torch.save would mask a disk-full OSError.
            current = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | current, buffer)
            with write_file_atomically(self.path) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())
        now = time.monotonic()
        self._next_save_time = now + max(
            MIN_SAVE_INTERVAL_SECONDS, (now - start) / MAX_SAVE_TIME_FRACTION
        )

    def delete_file(self) -> None:
        """Delete the checkpoint and any temporary file from an interrupted save."""
        for path in [
            self.path,
            *self.path.parent.glob(f".{glob.escape(self.path.name)}.*.partial"),
        ]:
            path.unlink(missing_ok=True)
