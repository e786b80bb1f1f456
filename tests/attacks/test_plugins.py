"""External methods: registration, the documented example, and `check_attack`."""

import re
import runpy
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import (
    create_conv_model,
    create_gray_images,
    create_linear_model,
    create_noisy_images,
    read_hdf5,
)

from mlat.api import Attack, MlatError, compute_bce_weights, list_attacks, register_attack
from mlat.attacks import gradient_provider, registry
from mlat.testing import check_attack

GUIDE = Path(__file__).parents[2] / "docs" / "adding-an-attack.md"


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    yield
    sys.modules.pop("nesterov", None)


def read_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)


def test_guide_python_examples_run(tmp_path, monkeypatch):
    source, *examples = read_code_blocks("python")
    (tmp_path / "nesterov.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"model": create_conv_model(), "images": create_noisy_images()}
    exec("\n".join(examples), namespace)
    baseline = Attack(namespace["model"], "mim", eps=8 / 255)(namespace["images"], type="hide-all")
    assert "nim" in list_attacks()
    assert namespace["result"].success.sum() >= baseline.success.sum() > 0


def test_guide_command_runs_and_source_edit_creates_new_run(shapes_cli):
    source = read_code_blocks("python")[0]
    arguments = shlex.split(read_code_blocks("sh")[0])[1:]
    Path("nesterov.py").write_text(source)
    first = read_hdf5(shapes_cli(*arguments).paths[0])
    assert first["attack"]["method"] == "nim" and first["attack"]["settings"]["decay"] == 0.9
    assert (first["gradients"] == 10).all()
    Path("nesterov.py").write_text(source + "# edited\n")
    assert read_hdf5(shapes_cli(*arguments).paths[0])["identity"] != first["identity"]


PLUGIN_SOURCE = """
SCALE = 1
call_count = 0

class Schedule:
    decay = 2

    def get_rate(self):
        return 3

def compute_step(offset=4):
    return SCALE * Schedule().get_rate() + offset + 5

def create_method(factor):
    def run(context, config):
        global call_count
        call_count += 1
        return factor * compute_step() + 6
    return run

method = create_method(7)
"""


@pytest.mark.parametrize("constant", ["SCALE = 1", *"234567"])
def test_source_digest_distinguishes_loaded_code_from_edited_file(tmp_path, constant):
    def load_method(directory, source):
        (path := tmp_path / directory / "plugin.py").parent.mkdir(exist_ok=True)
        path.write_text(source)
        return registry.get_attack(runpy.run_path(str(path))["method"])

    edited_source = PLUGIN_SOURCE.replace(constant, f"{constant}0")
    outdated, edited, copied = (
        load_method("first", PLUGIN_SOURCE),
        load_method("first", edited_source),
        load_method("second", edited_source),
    )
    edited.run(None, None)
    assert outdated.compute_source_digest() != edited.compute_source_digest()
    assert copied.compute_source_digest() == edited.compute_source_digest()


def compute_sign_step(context, config):
    margins, vjp = context.linearize(torch.zeros_like(context.images))
    return config.eps * vjp(compute_bce_weights(margins)).sign()


def run_sign_step(context, config):
    context.record_final(context.project(compute_sign_step(context, config)))


def run_outside_pixel_range(context, config):
    context.record_final(compute_sign_step(context, config))


def run_outside_budget(context, config):
    context.record_final(context.project(2 * compute_sign_step(context, config), 1.0))


def run_with_division_by_eps(context, config):
    step = compute_sign_step(context, config)
    context.record_final(context.project(step / config.eps * config.eps))


def run_without_recording(context, config):
    compute_sign_step(context, config)


def run_in_reverse(context, config):
    context.record_final(context.project(-compute_sign_step(context, config)))


def run_removal_only(context, config):
    removes_labels = ~(context.criterion.attacked & context.criterion.target).any(1, keepdim=True)
    context.record_final(context.project(compute_sign_step(context, config) * removes_labels))


def run_with_batch_statistic(context, config):
    scale = 1 - 0.01 * len(context) / (1 + len(context) % 5)
    context.record_final(context.project(scale * compute_sign_step(context, config)))


def run_with_nan_error(context, config):
    delta = context.project(compute_sign_step(context, config))
    if context.compute_margins(delta).isnan().any():
        raise FloatingPointError("NaN margins")
    context.record_final(delta)


def test_check_attack_accepts_unregistered_function_and_preserves_rng_state():
    rng_state = torch.get_rng_state()
    check_attack(run_sign_step, norm="linf")
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (run_outside_pixel_range, "outside the pixel range"),
        (run_outside_budget, "exceeds the linf budget 0.01"),
        (run_with_division_by_eps, "candidate is NaN"),
        (run_without_recording, "No image changed"),
        (run_in_reverse, "reduction attacks succeeded"),
        (run_removal_only, "augmentation attacks succeeded"),
        (run_with_batch_statistic, "depends on `batch_size`"),
        (run_with_nan_error, "NaN margins"),
    ],
)
def test_check_attack_rejects_defective_method(method, message):
    with pytest.raises((AssertionError, FloatingPointError), match=message):
        check_attack(method, norm="linf")


class NumpyModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = create_linear_model(labels=2)

    def forward(self, images):
        return self.model(torch.from_numpy(images.detach().numpy())).detach()


def run_random_search(context, config):
    for _ in range(config.steps):
        delta = context.project(context.sample_perturbation().sign())
        is_success, _ = context.record_successes(delta, context.compute_margins(delta))
        delta = context.remove_finished(is_success, delta)
        if not len(context):
            return
    context.record_final(delta)


@pytest.mark.parametrize("freeze", [False, True])
def test_gradient_free_method_attacks_non_differentiable_module(freeze, monkeypatch):
    register_attack("search", requires=())(run_random_search)
    model = NumpyModel()
    images = create_gray_images()
    with pytest.raises(MlatError, match="fgs needs gradients, and NumpyModel has none"):
        Attack(model, "fgs", freeze=freeze)(images, type="flip")
    monkeypatch.delattr(gradient_provider, "select_backend")
    result = Attack(model, "search", eps=0.2, freeze=freeze)(images, type="flip")
    assert result.success.all() and not result.gradients.any() and not result.masked.any()
    assert torch.equal(model(result.images) >= 0, result.target)


def test_linearize_raises_without_gradients_requirement():
    register_attack("undeclared", requires=())(run_sign_step)
    with pytest.raises(MlatError, match='register it with "gradients"'):
        Attack(create_linear_model(), "undeclared")(create_gray_images(), type="flip")


@dataclass
class ExampleOptions:
    decay: float = 1.0
    restarts: int = 1
    verbose: bool = False


def test_method_options_are_parsed_and_validated():
    received = []
    register_attack("spy", options=ExampleOptions)(
        lambda _, config: received.append(config.options)
    )
    model = create_linear_model()
    Attack(model, "spy", decay=2, restarts="3", verbose="True")(create_gray_images(), type="flip")
    assert received == [ExampleOptions(2.0, 3, True)]
    with pytest.raises(MlatError, match="restarts must be int"):
        Attack(model, "spy", restarts="1.5")
    with pytest.raises(MlatError, match=r"no option 'decai'.*decay"):
        Attack(model, "spy", decai=1)


@pytest.mark.parametrize(
    ("name", "properties", "message"),
    [
        ("pgd", {}, "built-in"),
        ("fgsm", {}, "built-in"),
        ("../x", {}, "lower-case word"),
        ("new", {"default_eps": {"l0": 1}}, "l0"),
        ("new", {"requires": ["hessian"]}, "hessian"),
        ("new", {"options": dict}, "must be a dataclass"),
    ],
)
def test_register_attack_rejects_invalid_arguments(name, properties, message):
    with pytest.raises(MlatError, match=message):
        register_attack(name, **properties)(run_sign_step)


@pytest.mark.parametrize(
    ("method", "message"),
    [("math:missing", "Can't load the method"), ("math:pi", "must be a function"), ("pdg", "pgd")],
)
def test_attack_rejects_invalid_method(method, message):
    with pytest.raises(MlatError, match=message):
        Attack(create_linear_model(), method)
