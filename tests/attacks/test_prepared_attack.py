"""`Attack` on a module that is being trained, and on a loaded model."""

import copy
import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from toys import create_conv_model, create_gray_images, create_linear_model, create_noisy_images

from mlat.api import Attack, MlatError, load_model
from mlat.attacks import attack as attack_module
from mlat.attacks import gradient_provider


@pytest.mark.parametrize("freeze", [False, True])
def test_attack_prepares_model_and_backend_once(freeze, monkeypatch):
    wrap_module = Mock(wraps=attack_module.wrap_module)
    select_backend = Mock(wraps=gradient_provider.select_backend)
    monkeypatch.setattr(attack_module, "wrap_module", wrap_module)
    monkeypatch.setattr(gradient_provider, "select_backend", select_backend)
    attack = Attack(create_conv_model(), "fgs", freeze=freeze)
    for count, attack_type in ((8, "flip"), (3, "hide-all"), (1, "extreme")):
        assert len(attack(create_noisy_images(count, seed=count), type=attack_type).images) == count
    assert wrap_module.call_count == select_backend.call_count == 1


def test_attack_samples_fresh_reproducible_randomness_per_call():
    images = create_noisy_images()
    attack, replica = (
        Attack(create_conv_model(), "pgd", steps=1, step_size=1e-4) for _ in range(2)
    )
    first, second = (attack(images, type="flip") for _ in range(2))
    assert (first.images - second.images).abs().mean() > 0.01
    assert not torch.equal(first.attacked, second.attacked)
    for expected in (first, second):
        assert torch.equal(replica(images, type="flip").images, expected.images)


@pytest.mark.parametrize(("precision", "autocast"), [("fp32", False), ("bf16", True)])
def test_attack_follows_weights_without_copying(precision, autocast):
    class Uncopyable(nn.Sequential):
        def __deepcopy__(self, memo):
            raise AssertionError("The module was copied.")

    model = Uncopyable(*create_linear_model(labels=1))
    images = create_gray_images()
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    attack = Attack(model, "fgs", eps=0.02, precision=precision)
    snapshots = []
    with torch.autocast("cpu", enabled=autocast):
        for _ in range(2):
            result = attack(images, type="extreme")
            snapshots.append((result, copy.deepcopy(model[1])))
            sum(item.square().sum() / 2 for item in model.parameters()).backward()
            optimizer.step()  # Negates every parameter.
            optimizer.zero_grad()
    for result, layer in snapshots:
        direction = -layer(images.flatten(1)).sign() * layer.weight.sign()
        assert torch.allclose((result.images - images).flatten(1), 0.02 * direction, atol=2e-5)
        assert torch.allclose(result.logits, layer(result.images.flatten(1)), atol=1e-4)


def test_attack_uses_current_weights_for_the_gradient_under_autocast():
    model = create_linear_model(labels=1)
    images = create_gray_images()
    attack = Attack(model, "fgs", eps=0.02, precision="bf16")
    with torch.autocast("cpu"):
        attack(images, type="extreme")
        with torch.no_grad():
            model[1].weight.copy_(model[1].weight.flip(1))
        result = attack(images, type="extreme")
    direction = -result.clean_logits.sign() * model[1].weight.sign()
    assert torch.equal((result.images - images).flatten(1).sign(), direction)


def test_frozen_attack_ignores_later_weight_updates():
    model = create_conv_model()
    images = create_noisy_images()
    attack = Attack(model, "fgs", freeze=True)
    expected = attack(images, type="extreme")
    nn.init.zeros_(model[0].weight)
    assert torch.equal(attack(images, type="extreme").images, expected.images)


@pytest.mark.parametrize("method", ["pgd", "auto", "ml-dp"])
@pytest.mark.parametrize("freeze", [False, True])
def test_attack_preserves_module_and_rng_state(method, freeze):
    model = nn.Sequential(nn.Dropout(0.5), *create_conv_model()).train()
    model[2].eval()
    model[1].requires_grad_(False)
    model[-1].weight.grad = torch.ones_like(model[-1].weight)
    images = create_noisy_images().requires_grad_()

    def capture_state():
        return {
            "modes": [module.training for module in model.modules()],
            "attributes": [sorted(vars(module)) for module in model.modules()],
            "requires_grad": [item.requires_grad for item in model.parameters()],
            "grad": [item.grad is not None and item.grad.tolist() for item in model.parameters()],
            "tensors": {name: item.tolist() for name, item in model.state_dict().items()},
            "rng": torch.get_rng_state().tolist(),
            "images": (images.tolist(), images.grad),
        }

    expected = capture_state()
    result = Attack(model, method, steps=25, eps=0.002, freeze=freeze)(images, type="extreme")
    assert capture_state() == expected
    assert result.gradients.all() and not result.images.requires_grad


def test_attack_restores_training_mode_after_error():
    model = create_conv_model().train()
    with pytest.raises(MlatError, match="target"):
        Attack(model)(create_noisy_images(), target=torch.zeros(1, 1))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(
    "create_context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_attack_ignores_callers_autograd_and_autocast_mode(create_context, freeze):
    model = create_conv_model()
    results = []
    for context in (nullcontext(), create_context()):
        with context:
            was_grad_enabled = torch.is_grad_enabled()
            attack = Attack(model, steps=10, precision="fp32", freeze=freeze)
            results.append(attack(create_noisy_images(), type="flip"))
            assert torch.is_grad_enabled() == was_grad_enabled
    expected, actual = results
    assert expected.success.any() and torch.equal(actual.images, expected.images)
    assert torch.equal(actual.logits, expected.logits)


def test_attack_runs_module_on_calling_thread():
    model = create_conv_model()
    threads = set()
    model.register_forward_hook(lambda *_: threads.add(threading.current_thread()))
    Attack(model, "bim", steps=2, batch_size=2)(create_noisy_images(), type="flip")
    assert threads == {threading.current_thread()}


def test_attack_returns_ineligible_float_images_unchanged():
    model = create_conv_model()
    images = torch.rand(16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    result = Attack(model, "fgs")(images, type="reduction", label=0)
    assert 0 < result.eligible.sum() < len(images)
    assert torch.equal(result.images[~result.eligible], images[~result.eligible])


def test_attack_accepts_loaded_model(trained_directory):
    model = load_model(trained_directory / "model.safetensors")
    images = torch.rand(2, 3, *model.card.size, generator=torch.Generator().manual_seed(0))
    attack = Attack(model, steps=20, eps=0.1)
    result = attack(images, type="flip", goal="mla-alpha")
    predictions = model.compute_logits(result.images) >= model.threshold_logits
    assert result.success.all() and (predictions.cpu() == result.target)[result.attacked].all()
    with pytest.raises(MlatError, match="Resize them first"):
        attack(create_gray_images())
    with pytest.raises(MlatError, match="describe a module"):
        Attack(model, thresholds=0.3)


@pytest.mark.parametrize("has_sigmoid", [False, True])
@pytest.mark.parametrize(("weight_scale", "bias"), [(0, 0), (0, 0.25), (1e-6, 0.25)])
def test_attack_reads_logits_after_untrained_outputs_in_unit_range(weight_scale, bias, has_sigmoid):
    trained, model = create_linear_model(), create_linear_model()
    with torch.no_grad():
        model[1].weight *= weight_scale
        model[1].bias.fill_(bias)
    images = create_gray_images()
    attack = Attack(nn.Sequential(model, nn.Sigmoid()) if has_sigmoid else model, "fgs")
    first = attack(images, type="extreme")
    if not weight_scale:
        assert (first.clean_logits == bias).all()
    model.load_state_dict(trained.state_dict())
    actual, expected = (item(images, type="extreme") for item in (attack, Attack(trained, "fgs")))
    assert torch.allclose(actual.clean_logits, trained(images), atol=1e-5)
    assert torch.equal(actual.images, expected.images)


def test_attack_restores_training_mode_through_overridden_train():
    class MergingLinear(nn.Linear):
        """Like a LoRA layer, it merges weights in eval mode."""

        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    layer, shared = MergingLinear(108, 2), nn.Dropout()
    model = nn.Sequential(nn.Flatten(), shared, nn.Sequential(shared, layer))
    shared.eval()
    merged_states = set()
    layer.register_forward_hook(lambda module, *_: merged_states.add(module.is_merged))
    Attack(model, "fgs")(create_gray_images(), type="flip")
    assert merged_states == {True}
    assert layer.training and not layer.is_merged and not shared.training


@pytest.mark.parametrize(("bias", "has_warning"), [(-100, True), (100, False)])
def test_attack_warns_if_no_image_is_eligible(caplog, bias, has_warning):
    model = create_linear_model()
    model[1].bias.data += bias
    result = Attack(model, "fgs")(create_gray_images(2))
    assert result.eligible.any() != has_warning
    assert ("None of the 2 image(s) is eligible" in caplog.text) == has_warning
