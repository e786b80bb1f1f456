"""Set torch's process-wide float32 precision switches to IEEE, and restore them.

Torch has legacy switches (`allow_tf32`, `set_float32_matmul_precision`) and per-operator ones
(`fp32_precision`). Reading a legacy switch raises if the two disagree, so both are set.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mlat.errors import MlatError, create_unknown_error

PRECISIONS = ("fp32", "bf16")
# int8 is for input gradients only, and applies to the backward pass.
FORWARD_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "int8": torch.float32}


def choose_precision(name: str, device: torch.device) -> str:
    """Return fp32 or bf16. auto is bf16 only with hardware support, since emulation is slower."""
    if name in PRECISIONS:
        return name
    if name != "auto":
        raise create_unknown_error("precision", name, ["auto", *PRECISIONS])
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_native_bf16 = torch.cpu._is_avx512_bf16_supported()
    return "bf16" if has_native_bf16 else "fp32"


def choose_gradient_precision(name: str, device: torch.device) -> str:
    """Return fp32, bf16 or int8 for input gradients. auto is int8 on an x86 CPU without bf16."""
    if name not in ("auto", *FORWARD_DTYPES):
        raise create_unknown_error("precision", name, ["auto", *FORWARD_DTYPES])
    has_int8 = device.type == "cpu" and torch.cpu._is_avx2_supported()
    if name == "int8" and not has_int8:
        raise MlatError('`precision="int8"` needs a CPU with AVX2. Use `precision="auto"`.')
    if name != "auto":
        return name
    precision = choose_precision(name, device)
    return "int8" if precision == "fp32" and has_int8 else precision


@contextmanager
def disable_reduced_precision(device: torch.device) -> Iterator[None]:
    """Turn off TF32 and bf16 arithmetic on float32 tensors, and any caller's autocast."""
    with IEEE_PRECISION, torch.autocast(device.type, enabled=False):
        yield


def _set_ieee_precision() -> Callable[[], None]:
    """Return the function that restores the previous settings."""
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    previous_values = [switch.fp32_precision for switch in switches]
    for switch in switches:
        switch.fp32_precision = "ieee"
    # In this state the first getter never raises, and the second exactly if its value is True.
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        cudnn_allows_tf32 = cudnn.allow_tf32
    except RuntimeError:
        cudnn_allows_tf32 = True
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"

    def restore_precision() -> None:
        torch.set_float32_matmul_precision(matmul_precision)
        cudnn.allow_tf32 = cudnn_allows_tf32
        for switch, value in zip(switches, previous_values, strict=True):
            # "none" inherits the backend's value, and the getter doesn't distinguish the two.
            switch.fp32_precision = "none"
            if switch.fp32_precision != value:
                switch.fp32_precision = value

    return restore_precision


class _IeeePrecision:
    """A reference-counted context, since threads enter and leave it in any order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entry_count = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._entry_count == 0:
                self._restore_precision = _set_ieee_precision()
            self._entry_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if self._entry_count == 0:
                self._restore_precision()


IEEE_PRECISION = _IeeePrecision()
