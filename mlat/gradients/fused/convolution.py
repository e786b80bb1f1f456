"""A frozen convolution and its input gradient.

The residual sum and the ReLU run inside the convolution. No input is saved, since no weight
gradient is needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from mlat.gradients.fused.int8 import Int8Gradient, is_int8_faster
from mlat.gradients.fused.kernels import (
    NHWC,
    DirectKernel,
    Geometry,
    InputGradient,
    Kernel,
    OneDnnKernel,
    WeightFactory,
)
from mlat.gradients.fused.pointwise import PointwiseKernel, is_wide_pointwise
from mlat.gradients.fused.winograd import WinogradKernel, choose_tile_size

MAX_STEM_CHANNELS = 4


def _is_cpu_float32(kernel_class: type[DirectKernel], sample: Tensor) -> bool:
    return kernel_class is OneDnnKernel and sample.dtype == torch.float32


def _create_kernel(
    kernel_class: type[DirectKernel],
    compute_weight: WeightFactory,
    weight_shape: Sequence[int],
    geometry: Geometry,
    sample: Tensor,
) -> Kernel:
    """Return the fastest kernel for inputs of the size and dtype of `sample`."""
    size = sample.shape[2:]
    # In bf16, Winograd's transforms would amplify the rounding error too much.
    allows_winograd = _is_cpu_float32(kernel_class, sample)
    if allows_winograd and (tile_size := choose_tile_size(weight_shape, geometry, size)):
        return WinogradKernel.from_weight(compute_weight(), geometry.padding, size, tile_size)
    return kernel_class(compute_weight, geometry)


def _create_flipped_kernel(
    conv: nn.Conv2d, kernel: DirectKernel, padding: Sequence[int], sample_output: Tensor
) -> Kernel:
    """At stride 1, the input gradient is a convolution with the flipped kernel."""

    def compute_weight() -> Tensor:
        grouped: Tensor = kernel.compute_weight().unflatten(0, (conv.groups, -1))
        return grouped.transpose(1, 2).flatten(0, 1).flip(2, 3)

    shape = (conv.in_channels, conv.out_channels // conv.groups, *conv.kernel_size)
    geometry = Geometry(padding, (1, 1), conv.dilation, conv.groups)
    return _create_kernel(type(kernel), compute_weight, shape, geometry, sample_output)


def _create_stem_gradient(
    conv: nn.Conv2d, kernel: DirectKernel, size: Sequence[int], sample_output: Tensor
) -> InputGradient:
    """Return the gradient of a strided layer on the image, whose few channels underuse SIMD.

    In this polyphase form, each phase of the stride is a separate output channel of one dense
    convolution, and the phases are then interleaved.
    """
    stride_y, stride_x = conv.stride
    top, left = kernel.geometry.padding
    height, width = conv.kernel_size
    weight = F.pad(kernel.compute_weight(), (0, -width % stride_x, 0, -height % stride_y))
    phases = weight.unflatten(3, (-1, stride_x)).unflatten(2, (-1, stride_y))
    weight = phases.permute(3, 5, 1, 0, 2, 4).flatten(0, 2).flip(2, 3)
    geometry = Geometry([side - 1 for side in weight.shape[2:]])
    convolve = _create_kernel(type(kernel), lambda: weight, weight.shape, geometry, sample_output)

    def compute_gradient(grad: Tensor) -> Tensor:
        blocks = convolve(grad).permute(0, 2, 3, 1).unflatten(3, (stride_y, stride_x, -1))
        image = blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        bottom = top + size[0] - image.shape[1]
        right = left + size[1] - image.shape[2]
        return F.pad(image, (0, 0, -left, right, -top, bottom)).permute(0, 3, 1, 2)

    return compute_gradient


def _create_upsampled_gradient(
    flipped: Kernel, stride: Sequence[int], output_padding: list[int]
) -> InputGradient:
    """A strided layer's gradient is that of stride 1, with zeros at the skipped outputs."""

    def compute_gradient(grad: Tensor) -> Tensor:
        size = [
            (side - 1) * step + 1 + padding
            for side, step, padding in zip(grad.shape[2:], stride, output_padding, strict=True)
        ]
        upsampled = grad.new_zeros(len(grad), *size, grad.shape[1]).permute(0, 3, 1, 2)
        upsampled[:, :, :: stride[0], :: stride[1]] = grad
        return flipped(upsampled)

    return compute_gradient


def _create_input_gradient(
    conv: nn.Conv2d, kernel: DirectKernel, size: Sequence[int], sample_output: Tensor
) -> InputGradient:
    extents = [
        step * (side - 1) for step, side in zip(conv.dilation, conv.kernel_size, strict=True)
    ]
    flipped_padding = [
        extent - pad for extent, pad in zip(extents, kernel.geometry.padding, strict=True)
    ]
    can_flip = min(flipped_padding) >= 0
    if conv.stride == (1, 1) and can_flip:
        return _create_flipped_kernel(conv, kernel, flipped_padding, sample_output)
    if conv.in_channels <= MAX_STEM_CHANNELS and conv.groups == 1 and conv.dilation == (1, 1):
        return _create_stem_gradient(conv, kernel, size, sample_output)
    output_padding = [
        (side + 2 * pad - extent - 1) % step
        for side, pad, extent, step in zip(
            size, kernel.geometry.padding, extents, conv.stride, strict=True
        )
    ]
    # oneDNN's transposed depthwise convolution is many times slower in bf16.
    if sample_output.is_cpu and conv.groups == conv.in_channels and can_flip:
        flipped = _create_flipped_kernel(conv, kernel, flipped_padding, sample_output)
        return _create_upsampled_gradient(flipped, conv.stride, output_padding)
    return kernel.create_transposed_convolution(output_padding, sample_output)


def _create_relu_mask(output: Tensor) -> Tensor:
    """Return a tensor that is zero where a ReLU's `output` is."""
    # In float32 on a CPU, bytes take a quarter of the memory and no more time. Conversion is
    # vectorized from uint8, and not from bool.
    is_cpu_float32 = output.is_cpu and output.dtype == torch.float32
    return output.bool().view(torch.uint8) if is_cpu_float32 else output


def _apply_relu_mask(grad: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype == torch.uint8:
        return mask.to(grad.dtype).mul_(grad)
    masked: Tensor = torch.ops.aten.threshold_backward(grad, mask, 0)
    return masked


class _FusedConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: "FusedConv", x: Tensor, residual: Tensor | None) -> Tensor:
        output = layer.kernel(x.contiguous(memory_format=NHWC), layer.bias, residual, layer.relu)
        ctx.layer = layer
        if layer.relu and any(ctx.needs_input_grad):
            ctx.save_for_backward(_create_relu_mask(output))
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        grad = grad.contiguous(memory_format=NHWC)
        if ctx.layer.relu:
            grad = _apply_relu_mask(grad, *ctx.saved_tensors)
        _, needs_input_grad, needs_residual_grad = ctx.needs_input_grad
        input_grad = ctx.layer.compute_input_gradient(grad) if needs_input_grad else None
        return None, input_grad, grad if needs_residual_grad else None


def _compute_scale_and_bias(
    conv: nn.Conv2d, norm: nn.BatchNorm2d | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the factor and the offset of each output channel, with `norm` folded in."""
    if norm is None or norm.running_mean is None or norm.running_var is None:
        return None, conv.bias
    ones = conv.weight.new_ones(conv.out_channels, 1, 1, 1)
    statistics = (norm.running_mean, norm.running_var, norm.eps)
    scale, bias = fuse_conv_bn_weights(ones, conv.bias, *statistics, norm.weight, norm.bias)
    return scale.detach().flatten(), bias


class FusedConv(nn.Module):
    """relu(norm(conv(x)) + residual), where only conv is required.

    The first call fixes the image size, the dtype and whether `allows_int8` applies.
    """

    def __init__(
        self,
        kernel_class: type[DirectKernel],
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d | None = None,
        *,
        relu: bool,
    ) -> None:
        super().__init__()
        # A list hides the layers from Module.to, so that they are folded in float32.
        self._pending = [(kernel_class, conv, norm)]
        self.relu = relu
        self.allows_int8 = False

    def _prepare_kernels(self, x: Tensor) -> None:
        kernel_class, conv, norm = self._pending.pop()
        weight = conv.weight.detach()
        scale, bias = _compute_scale_and_bias(conv, norm)

        def compute_weight() -> Tensor:
            return weight if scale is None else weight * scale.view(-1, 1, 1, 1)

        self.bias = None if bias is None else bias.detach().to(x.dtype)
        padding = [int(side) for side in conv.padding]
        geometry = Geometry(padding, conv.stride, conv.dilation, conv.groups)
        self.kernel: Kernel
        if _is_cpu_float32(kernel_class, x) and is_wide_pointwise(weight.shape, geometry):
            self.kernel = PointwiseKernel(weight.flatten(1), output_scale=scale)
        else:
            self.kernel = _create_kernel(kernel_class, compute_weight, weight.shape, geometry, x)
        output = self.kernel(x.contiguous(memory_format=NHWC), self.bias, None, self.relu)
        self.output_shape = output.shape[1:]
        self.compute_input_gradient: InputGradient
        has_winograd = isinstance(self.kernel, WinogradKernel)
        if self.allows_int8 and is_int8_faster(weight.shape, geometry, has_winograd=has_winograd):
            self.compute_input_gradient = Int8Gradient(compute_weight(), geometry, x.shape[2:])
        elif isinstance(self.kernel, PointwiseKernel | WinogradKernel):
            self.compute_input_gradient = self.kernel.transpose()
        else:
            self.compute_input_gradient = _create_input_gradient(
                conv, kernel_class(compute_weight, geometry), x.shape[2:], output
            )

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._pending:
            self._prepare_kernels(x.detach())
        if residual is not None:
            residual = residual.expand(len(x), *self.output_shape)
        output: Tensor = _FusedConvFunction.apply(self, x, residual)
        return output
