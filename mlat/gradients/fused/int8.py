"""Input gradients of wide layers with int8 products, on a CPU. Outputs stay exact in float32.

After the forward pass, the backward pass is linear, so rounding adds noise to a gradient and
changes no ReLU mask.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlat.gradients.fused.kernels import NHWC, Geometry

# Without VNNI, oneDNN adds pairs of products in int16, which saturates unless a factor has 7 bits.
MAX_WEIGHT_LEVEL = 63
MAX_GRADIENT_LEVEL = 127
ZERO_POINT = 128  # oneDNN's fast kernels take unsigned inputs.
# With fewer channels, quantizing costs about as much as the faster product saves.
MIN_CHANNEL_COUNT = 96
# With fewer channels, Winograd's convolution is as fast.
MIN_WINOGRAD_CHANNEL_COUNT = 512
MIN_SCALE = 1e-30


def is_int8_faster(weight_shape: Sequence[int], geometry: Geometry, *, has_winograd: bool) -> bool:
    """Return whether `Int8Gradient` suits a convolution."""
    min_channel_count = MIN_WINOGRAD_CHANNEL_COUNT if has_winograd else MIN_CHANNEL_COUNT
    is_dense = max(geometry.groups, *geometry.dilation) == 1
    return is_dense and min(weight_shape[:2]) >= min_channel_count


def _split_channel_norms(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight` with output channels of norm 1, and their norms, (1, channels, 1, 1).

    The norms then multiply the gradient. Otherwise one large channel would round the others to 0.
    """
    norms = torch.linalg.vector_norm(weight, dim=(1, 2, 3), keepdim=True)
    return weight / norms.clamp_min(MIN_SCALE), norms.view(1, -1, 1, 1)


def _create_convolution(weight: Tensor, input_size: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """Return the unpadded convolution from quantized values to float32."""
    scales = weight.abs().amax((1, 2, 3)).clamp_min(MIN_SCALE) / MAX_WEIGHT_LEVEL
    levels = (weight / scales.view(-1, 1, 1, 1)).round_().to(torch.int8).contiguous()
    geometry = ([1, 1], [0, 0], [1, 1], 1)  # The stride, padding, dilation and groups.
    input_shape = [1, weight.shape[1], *input_size]
    packed = torch.ops.onednn.qconv_prepack(levels, scales, 1.0, ZERO_POINT, *geometry, input_shape)
    weights = (packed, scales, torch.zeros(len(weight), dtype=torch.int64), None)
    output_options: tuple[object, ...] = (1.0, 0, torch.float32, "none", [], "")
    return lambda x: torch.ops.onednn.qconv2d_pointwise(
        x, 1.0, ZERO_POINT, *weights, *geometry, *output_options
    )


def _quantize_gradient(
    grad: Tensor, channel_norms: Tensor, scale_dims: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Return uint8 levels and the scales, of which each covers `scale_dims`."""
    grad = grad * channel_norms
    largest = grad.amax(scale_dims, keepdim=True).maximum(-grad.amin(scale_dims, keepdim=True))
    scales = largest.div_(MAX_GRADIENT_LEVEL).clamp_min_(MIN_SCALE)
    # Conversion from float32 is vectorized to int8, and not to uint8.
    levels = grad.mul_(scales.reciprocal()).round_().to(torch.int8)
    return levels.view(torch.uint8).bitwise_xor_(ZERO_POINT), scales


class _Phase(NamedTuple):
    """Along one axis, every `stride`-th input, which all use the same taps of the kernel."""

    inputs: slice
    taps: slice
    padding: tuple[int, int]  # Of the output's gradient. A negative value crops it.
    padded_size: int


def _list_phases(size: int, kernel_size: int, stride: int, padding: int) -> list[_Phase]:
    output_size = (size + 2 * padding - kernel_size) // stride + 1
    phases = []
    for start in range(min(stride, size)):
        shift, first_tap = divmod(start + padding, stride)
        input_count = len(range(start, size, stride))
        if tap_count := len(range(first_tap, kernel_size, stride)):
            sides = (tap_count - 1 - shift, input_count + shift - output_size)
            inputs, taps = slice(start, None, stride), slice(first_tap, None, stride)
            phases.append(_Phase(inputs, taps, sides, output_size + sum(sides)))
    return phases


class Int8Gradient:
    """The input gradient of a dense convolution with `weight`, for inputs of `size`.

    Each phase of the stride is one convolution at stride 1. An image's gradient does not depend on
    the others in its batch.
    """

    def __init__(self, weight: Tensor, geometry: Geometry, size: Sequence[int]) -> None:
        weight, self._channel_norms = _split_channel_norms(weight)
        self._shape = (weight.shape[1], *size)
        # Where no pixels are summed, each has its own scale.
        is_pointwise = max(weight.shape[2:]) == 1 and not any(geometry.padding)
        self._scale_dims = (1,) if is_pointwise else (1, 2, 3)
        axes = map(_list_phases, size, weight.shape[2:], geometry.stride, geometry.padding)
        self._phases = []
        for y, x in product(*axes):
            flipped = weight[:, :, y.taps, x.taps].transpose(0, 1).flip(2, 3)
            convolve = _create_convolution(flipped, (y.padded_size, x.padded_size))
            self._phases.append((y, x, convolve))
        self._has_unused_inputs = len(self._phases) < math.prod(geometry.stride)

    def __call__(self, grad: Tensor) -> Tensor:
        levels, scales = _quantize_gradient(grad, self._channel_norms, self._scale_dims)
        result = torch.empty(len(grad), *self._shape, dtype=grad.dtype, memory_format=NHWC)
        if self._has_unused_inputs:
            result.zero_()
        for y, x, convolve in self._phases:
            padding = (*x.padding, *y.padding)
            padded = F.pad(levels, padding, value=ZERO_POINT) if any(padding) else levels
            torch.mul(convolve(padded), scales, out=result[:, :, y.inputs, x.inputs])
        return result


class _Int8LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: "Int8Linear", x: Tensor) -> Tensor:
        ctx.layer = layer
        # Autograd forbids in-place operations on a view that a custom function returns.
        return F.linear(x, layer.weight, layer.bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        pixels = grad.reshape(1, -1, 1, grad.shape[-1]).permute(0, 3, 1, 2)
        levels, scales = _quantize_gradient(pixels, ctx.layer.channel_norms, (1,))
        result = ctx.layer.convolve(levels).mul_(scales)
        return None, result.permute(0, 2, 3, 1).reshape(*grad.shape[:-1], -1)


class Int8Linear(nn.Linear):
    """Shares the parameters of a frozen `layer`."""

    # oneDNN selects the weights' layout for an input size. Any size of many rows gives the same.
    TYPICAL_INPUT_SIZE = (784, 1)

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        weight, self.channel_norms = _split_channel_norms(layer.weight.detach()[:, :, None, None])
        self.convolve = _create_convolution(weight.transpose(0, 1), self.TYPICAL_INPUT_SIZE)

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = _Int8LinearFunction.apply(self, input)
        return output


def replace_linear_layers(network: nn.Module) -> None:
    """Replace the wide linear layers of a private copy, unless a hook could change them."""
    for name, module in list(network.named_modules(remove_duplicate=False)):
        has_hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        is_plain = name and type(module) is nn.Linear and not has_hooks
        if is_plain and min(module.weight.shape) >= MIN_CHANNEL_COUNT:
            network.set_submodule(name, Int8Linear(module))
