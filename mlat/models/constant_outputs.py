"""Find the outputs that no input can change.

Equal outputs on a few images prove nothing, since an output may be saturated or rounded there.
An output is constant only if no data flows to it from the input.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlat.models.heads import AttentionHead, ConcatenatedHead

# ATen operators that read only their argument's shape.
FACTORIES = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros"),
}

# Operators whose result is NaN wherever it depends on a NaN.
NAN_PRESERVING = {
    *("_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy", "fill", "index"),
    *("index_put", "index_select", "masked_fill", "mean", "repeat", "stack", "sum", "where"),
    "zero",
}

# For bilinear operators: the indices of the two factors, and of the bias, among the arguments.
BILINEAR = {
    "addmm": (1, 2, 0),
    "bmm": (0, 1, None),
    "convolution": (0, 1, 2),
    "mm": (0, 1, None),
    "mul": (0, 1, None),
}

EXPORTS = {"__array__", "__dlpack__", "data_ptr", "numpy", "tolist"}


class _UntrackedFlowError(Exception):
    """A value that depends on the input has left torch."""


def _get_tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _apply_bilinear(func: Any, args: Any, kwargs: Any, indices: tuple[Any, ...]) -> Tensor:
    """Call `func`, treating zero times NaN as zero."""
    first, second, bias = indices

    def compute_dependence(tainted: int, other: int) -> Tensor:
        masks = list(args)
        masks[tainted] = torch.as_tensor(args[tainted]).isnan().float()
        masks[other] = (torch.as_tensor(args[other]) != 0).float()
        if bias is not None and args[bias] is not None:
            masks[bias] = args[bias].isnan().float()
        dependence: Tensor = func(*masks) > 0
        return dependence

    result: Tensor = func(*(a.nan_to_num() if isinstance(a, Tensor) else a for a in args), **kwargs)
    dependence = compute_dependence(first, second) | compute_dependence(second, first)
    return result.masked_fill(dependence, math.nan)


class _TaintTracking(TorchDispatchMode):
    """NaN marks each element that depends on the input. Other dtypes are marked by storage."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tainted_storages: dict[int, Tensor] = {}

    def is_tainted(self, tensor: Tensor) -> bool:
        if tensor.is_floating_point():
            return any(tensor.isnan().any().view(1).tolist())
        return tensor.untyped_storage().data_ptr() in self._tainted_storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        tainted = list(filter(self.is_tainted, _get_tensors((args, kwargs))))
        if not tainted or name in FACTORIES or func.is_view:
            return func(*args, **kwargs)
        is_elementwise = all(tensor.is_floating_point() for tensor in tainted)
        if is_elementwise and name in BILINEAR and "out" not in kwargs:
            return _apply_bilinear(func, args, kwargs, BILINEAR[name])
        masks = [tensor.isnan() for tensor in tainted]
        result = func(*args, **kwargs)
        if not (outputs := _get_tensors(result)):
            raise _UntrackedFlowError
        for output in outputs:
            if not output.is_floating_point():
                self._tainted_storages[output.untyped_storage().data_ptr()] = output
            elif is_elementwise and name.removesuffix("_") in NAN_PRESERVING:
                continue
            elif is_elementwise and torch.Tag.pointwise in func.tags:
                for mask in masks:
                    output.masked_fill_(mask, math.nan)
            else:
                output.fill_(math.nan)
        return result


class _ExportGuard(TorchFunctionMode):
    """Conversions to NumPy and to lists bypass the dispatcher."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in EXPORTS:
            raise _UntrackedFlowError
        return func(*args, **(kwargs or {}))


def find_zero_rows(head: nn.Module) -> Tensor | None:
    """Return a mask of the outputs with all-zero weights, or None if `head` has no linear layer."""
    if isinstance(head, ConcatenatedHead):
        base_mask = find_zero_rows(head.own)
        added_mask = find_zero_rows(head.added)
        if base_mask is None or added_mask is None:
            return None
        return torch.cat([base_mask, added_mask])
    layer = head.classifier if isinstance(head, AttentionHead) else head
    return (layer.weight == 0).all(1) if isinstance(layer, nn.Linear) else None


@torch.no_grad()
def find_independent_outputs(classifier: nn.Module, images: Tensor) -> Tensor:
    """Return a mask of the outputs proved independent of the input, given two or more `images`."""
    logits: Tensor = classifier(images)
    candidates = (logits == logits[0]).all(0)
    if not candidates.any():
        return candidates
    try:
        with _ExportGuard(), _TaintTracking():
            marked: Tensor = classifier(torch.full_like(images[:1], math.nan))
    except Exception:  # Also the user's code, which may raise any exception type on NaN.
        return torch.zeros_like(candidates)
    return candidates & ~marked[0].isnan()
