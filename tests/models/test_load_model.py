"""`load_model`, the values of a stage's `model` argument, and the CLI's import path."""

import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from mlat import api
from mlat.commands.import_path import extend_import_path
from mlat.models.loaders.model_file import _SkipInitialization
from mlat.models.loaders.source_files import SourceRecorder
from mlat.models.loaders.torch_module import wrap_module


def create_module():
    """Return a model that is exact on the `photos` fixture."""
    module = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3)
    )
    module[2].load_state_dict({"weight": 50 * torch.eye(3), "bias": torch.full([3], -8.0)})
    module.input_size = 32
    return module


def test_evaluate_accepts_every_model_form(photos_csv):
    loaded = api.load_model(create_module(), labels=["cat", "dog", "car"], size=32)
    for model in (loaded, create_module(), api.ModelSource(create_module(), size=(32, 32))):
        assert api.evaluate(model=model, data=photos_csv)["exact_match"] == 1
    assert api.load_model(loaded) is loaded


def test_load_model_overrides_file_thresholds(tmp_path):
    checkpoint_path = tmp_path / "weights.pth"
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), checkpoint_path)
    output = tmp_path / "model.safetensors"
    imported = api.import_model(
        checkpoint_path, backbone="test_resnet", labels=["a", "b"], size=32, output=output
    )
    assert api.load_model(str(output)).fingerprint == imported.fingerprint
    model = api.load_model(output, thresholds=0.8)
    assert model.card.thresholds == (0.8, 0.8) and model.fingerprint != imported.fingerprint


def test_load_model_rejects_invalid_arguments():
    with pytest.raises(api.MlatError, match="`model` must be a path"):
        api.load_model(3)
    with pytest.raises(api.MlatError, match="`size` must be"):
        api.load_model(create_module(), size=0)


def test_wrap_module_hashes_files_lazily_and_once(monkeypatch):
    calls = []
    monkeypatch.setattr(SourceRecorder, "hash_files", lambda *args: calls.append(args) or {})
    model = wrap_module(create_module(), torch.device("cpu"), number_outputs=True, copy=False)
    assert not calls
    assert model.fingerprint and model.source_files == {} and len(calls) == 1


def test_source_files_exclude_mlat_files():
    recorder = SourceRecorder()
    with recorder.record_files():
        extend_import_path([])
    assert recorder.hash_files(["mlat.commands.attack"]) == {}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("attack --method mine:run", True),
        ("attack --model=mine:load", True),
        ("model eval mine:load", True),
        ("attack --model a.safetensors --device cuda:0", False),
    ],
)
def test_import_path_is_extended_only_for_code(tmp_path, monkeypatch, command, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    extend_import_path(command.split())
    assert (str(Path.cwd()) in sys.path) is expected


@pytest.mark.parametrize(("mean", "low", "high"), [(0, -2, 2), (1, 0.5, 3), (0, -0.1, 0.1)])
def test_skipped_initialization_passes_the_rejection_test_of_trunc_normal(mean, low, high):
    weight = torch.full((4,), 5.0)  # Stale memory, which `trunc_normal_` would reject for ever.
    with _SkipInitialization():
        assert weight.clone().normal_(mean, 1).eq(mean).all()
        torch.nn.init.trunc_normal_(weight, mean, 1, low, high)
    assert ((low <= weight) & (weight <= high)).all()


def create_linear_module(**attributes):
    module = torch.nn.Sequential(
        torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2)
    )
    vars(module).update({"input_size": 8, "labels": ["a", "b"], **attributes})
    return module


@pytest.mark.parametrize(
    "labels", [{"dog": 1, "cat": 0}, {1: "dog", 0: "cat"}, np.array(["cat", "dog"])]
)
def test_load_model_orders_labels_by_output_index(labels):
    assert api.load_model(create_linear_module(labels=labels)).card.labels == ("cat", "dog")
    assert api.load_model(create_linear_module(), labels=labels).card.labels == ("cat", "dog")


@pytest.mark.parametrize("labels", [{"cat", "dog"}, "ab", {"cat": "a pet", "dog": "a pet"}])
def test_load_model_rejects_labels_without_order(labels):
    with pytest.raises(api.MlatError, match="`labels` must be"):
        api.load_model(create_linear_module(labels=labels))


@pytest.mark.parametrize("input_size", [(3, 8, 12), (8, 12, 3), (1, 3, 8, 12), (8, 12)])
def test_load_model_drops_channels_from_input_size(input_size):
    assert api.load_model(create_linear_module(input_size=input_size)).card.size == (8, 12)
