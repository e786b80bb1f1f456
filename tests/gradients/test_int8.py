"""int8 input gradients, against autograd's."""

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mlat.api import Attack, MlatError
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.base import linearize_function
from mlat.gradients.fused.int8 import Int8Gradient, Int8Linear, replace_linear_layers
from mlat.gradients.fused.kernels import NHWC, Geometry
from mlat.gradients.selection import select_backend
from mlat.models.base import ModelCapabilities
from mlat.models.classifier import Classifier, freeze_model
from mlat.runtime.precision import choose_gradient_precision

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="no AVX2")

CPU = torch.device("cpu")
FROZEN = ModelCapabilities(has_static_weights=True)


def create_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def create_int8_gradient(conv, size):
    return Int8Gradient(conv.weight.detach(), Geometry(conv.padding, conv.stride), size)


def create_wide_network():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 96, 3), nn.ReLU(), nn.Conv2d(96, 128, 3, 2, 1), nn.ReLU()]
    head = [nn.Flatten(), nn.Linear(128 * 9, 96), nn.ReLU(inplace=True), nn.Linear(96, 4)]
    return nn.Sequential(*layers, *head).eval()


@settings(max_examples=60)
@given(
    create_pair_strategy(1, 4),
    create_pair_strategy(1, 3),
    create_pair_strategy(0, 2),
    create_pair_strategy(4, 9),
)
def test_int8_gradient_is_exact_on_representable_values(kernel, stride, padding, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 16, kernel, stride, padding).requires_grad_(False)
    # Extreme levels alone, which would also reveal a saturated sum.
    conv.weight.sign_()
    output, vjp = linearize_function(conv, torch.randn(2, 8, *size))
    grad = torch.randn_like(output).sign().contiguous(memory_format=NHWC)
    torch.testing.assert_close(create_int8_gradient(conv, size)(grad), vjp(grad))


@pytest.mark.parametrize("kernel", [1, 3])
def test_int8_gradient_scales_each_image_separately(kernel):
    torch.manual_seed(0)
    conv = nn.Conv2d(32, 32, kernel).requires_grad_(False)
    output, vjp = linearize_function(conv, torch.randn(4, 32, 6, 6))
    magnitudes = torch.tensor([1e-20, 1e10, 0, torch.nan]).view(-1, 1, 1, 1)
    grad = (magnitudes * torch.randn_like(output)).contiguous(memory_format=NHWC)
    compute_gradient = create_int8_gradient(conv, (6, 6))
    actual, expected = compute_gradient(grad), vjp(grad).double()
    for row in (0, 1):
        assert (actual[row] - expected[row]).norm() < 0.03 * expected[row].norm()
    assert torch.equal(actual[:1], compute_gradient(grad[:1]))
    assert not actual[2].any() and actual[3].isnan().all()


@pytest.mark.parametrize("shape", [(3,), (2, 5), (2, 3, 4)])
def test_int8_linear_has_exact_output_and_close_gradient(shape):
    torch.manual_seed(0)
    layer = nn.Linear(100, 130).requires_grad_(False)
    inputs, weights = torch.randn(*shape, 100), torch.randn(*shape, 130)
    actual, expected = (linearize_function(item, inputs) for item in (Int8Linear(layer), layer))
    assert torch.equal(actual.output, expected.output)
    gradient = expected.vjp(weights)
    assert 0 < (actual.vjp(weights) - gradient).norm() < 0.02 * gradient.norm()


def test_replace_linear_layers_skips_narrow_and_hooked_layers():
    network = nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96), nn.Linear(96, 20))
    network[1].register_forward_hook(lambda module, inputs, output: 2 * output)
    replace_linear_layers(network)
    assert [type(layer) for layer in network] == [Int8Linear, nn.Linear, nn.Linear]


@pytest.mark.parametrize(
    ("backbone", "options"),
    [
        ("resnet26", {"zero_init_last": False}),
        ("convnext_atto", {"ls_init_value": 1.0}),
        ("vit_tiny_patch16_224", {"img_size": 64, "depth": 3}),
    ],
)
def test_int8_backend_rounds_only_the_gradient(backbone, options):
    torch.manual_seed(0)
    network = timm.create_model(backbone, num_classes=5, **options)
    classifier = freeze_model(Classifier(network, nn.Identity()), CPU)
    images, weights = torch.rand(2, 3, 64, 64), torch.randn(2, 5)
    backend = select_backend(classifier, FROZEN, images[:1], "int8")
    assert (backend.name, backend.precision) == ("fused", "int8")
    actual, expected = (item.linearize(images) for item in (backend, AutogradBackend(classifier)))
    torch.testing.assert_close(actual.output, expected.output, atol=1e-4, rtol=1e-4)
    gradient = expected.vjp(weights)
    assert 1e-3 < (actual.vjp(weights) - gradient).norm() / gradient.norm() < 0.1


def select_int8_backend(network, name="auto"):
    classifier = freeze_model(Classifier(network, nn.Identity()), CPU)
    backend = select_backend(classifier, FROZEN, torch.rand(1, 3, 8, 8), "int8", name)
    return backend.name, backend.precision


@torch.no_grad()
def test_int8_backend_is_unaffected_by_dead_units_with_huge_weights():
    network = create_wide_network()
    for layer in (network[2], network[5]):
        layer.weight[0], layer.bias[0] = 1e4, -1e12
    assert select_int8_backend(network) == ("fused", "int8")


@pytest.mark.parametrize("name", ["auto", "fused"])
@torch.no_grad()
def test_select_backend_falls_back_to_fp32_if_int8_loses_the_gradient(name):
    network = create_wide_network()
    # Two equal units with huge gradients that cancel, which round all other gradients to 0.
    network[5].weight[1], network[5].bias[:2] = network[5].weight[0], 1
    network[7].weight[:, :2] = torch.tensor([100, -100])
    assert select_int8_backend(network, name) == ("fused", "fp32")


@pytest.mark.parametrize("name", ["auto", "autograd"])
def test_select_backend_uses_fp32_on_live_weights(name):
    arguments = create_wide_network(), ModelCapabilities(), torch.rand(1, 3, 8, 8)
    assert select_backend(*arguments, "int8", name).precision == "fp32"


def test_int8_attack_moves_logits_as_far_as_fp32():
    network, images = create_wide_network(), torch.rand(8, 3, 8, 8)
    changes = [
        Attack(network, "bim", freeze=True, precision=precision)(images, type="extreme").logits
        - network(images)
        for precision in ("int8", "fp32")
    ]
    assert not torch.equal(*changes)
    assert changes[0].abs().sum().item() == pytest.approx(changes[1].abs().sum().item(), rel=0.01)


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "int8"), (True, "bf16")])
def test_choose_gradient_precision_selects_int8_without_bf16(has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert choose_gradient_precision("auto", CPU) == expected


def test_choose_gradient_precision_rejects_int8_on_gpu():
    with pytest.raises(MlatError, match="needs a CPU"):
        choose_gradient_precision("int8", torch.device("cuda"))
