"""The backend that differentiates a rewritten, frozen copy of a classifier."""

from functools import partial

import torch
from torch import Tensor, nn

from mlat.gradients.base import Linearization, linearize_function
from mlat.gradients.fused.convolution import FusedConv
from mlat.gradients.fused.graph_rewrite import fuse_network
from mlat.gradients.fused.int8 import replace_linear_layers
from mlat.gradients.fused.kernels import NHWC, select_kernel_class
from mlat.gradients.fused.timm_layers import skip_unused_tokens
from mlat.gradients.smooth_relu import ReluSmoothing, replace_relus
from mlat.models.classifier import Classifier
from mlat.models.copying import copy_module
from mlat.runtime.batching import BatchPadder
from mlat.runtime.precision import FORWARD_DTYPES


class _CastNetwork(nn.Module):
    def __init__(self, network: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.network = network.to(dtype, memory_format=NHWC)  # type: ignore[call-overload]
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images.to(self.dtype, memory_format=NHWC))
        return features.float()


def _enable_int8_gradients(network: nn.Module) -> None:
    replace_linear_layers(network)
    for module in network.modules():
        if isinstance(module, FusedConv):
            module.allows_int8 = True


class FusedBackend:
    """Runs the body in `precision` with channels last, and the head in float32.

    With `fuse=False` the layers stay as they are, which suits a body that cannot be traced.
    """

    def __init__(
        self,
        classifier: Classifier,
        precision: str,
        image_shape: torch.Size,
        *,
        fuse: bool = True,
        smooth_relu: bool = False,
    ) -> None:
        self.name = "fused" if fuse else "unfused"
        self.precision = precision
        self._relu_smoothing = ReluSmoothing()
        self._padder = BatchPadder()
        # New parameters on the same memory: casts and folds replace weights, and never edit them.
        shared = {
            id(parameter): nn.Parameter(parameter.data, requires_grad=False)
            for parameter in classifier.parameters()
        }
        self.module = copy = copy_module(classifier, shared)
        if smooth_relu:
            replace_relus(copy.body, self._relu_smoothing)
        if fuse:
            skip_unused_tokens(copy.body)
            copy.body = fuse_network(copy.body, select_kernel_class(classifier.mean.device))
        if precision == "int8":
            _enable_int8_gradients(copy.body)
        copy.body = _CastNetwork(copy.body, FORWARD_DTYPES[precision])
        # Broadcasting over three innermost channels is slow, so the statistics span a whole row.
        channel_count = max(image_shape[0], copy.mean.shape[1])  # `mean` may repeat a grey image.
        width = image_shape[2]
        copy.mean = copy.mean.expand(1, channel_count, 1, width).contiguous(memory_format=NHWC)
        copy.std = copy.std.expand(1, channel_count, 1, width).contiguous(memory_format=NHWC)

    def linearize(self, images: Tensor, *, relu_smoothing: float = 0.0) -> Linearization:
        self._relu_smoothing.value = relu_smoothing
        return linearize_function(partial(self._padder.run_padded, self.module), images)
