"""Label names, input sizes and `transform_input` on import, and backbones of spatial heads."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import Normalize

from mlat.api import import_model
from mlat.artifacts.model_file import ModelCard, read_card
from mlat.models.backbones import create_body, fold_transform_input
from mlat.models.factory import create_classifier
from mlat.models.loaders.checkpoint import _list_normalizations, create_checkpoint_card
from mlat.models.loaders.importers import ImportOptions
from mlat.models.loaders.label_names import find_label_names
from mlat.models.loaders.model_file import create_file_backed_model, load_model_file
from mlat.models.loaders.stored_settings import apply_stored_settings
from mlat.models.loaders.timm_hub import get_published_labels

MODEL_PATH = Path("model.safetensors")

NAMES = ["dog", "car", "cat"]

IMPORT = ("model", "import", "--backbone", "test_resnet", "--size", 32)


def create_index(index_type, fields):
    raise AssertionError("A checkpoint's code must not run.")


class PandasIndex:
    def __reduce__(self):
        return create_index, (PandasIndex, {"data": np.array(NAMES, dtype=object), "name": None})


@pytest.fixture
def weights():
    return timm.create_model("test_resnet", num_classes=3).state_dict()


@pytest.mark.parametrize(
    "metadata",
    [
        {"idx_to_class": {2: "cat", 0: "dog", 1: "car"}},
        {"class_to_idx": {"car": 1, "cat": 2, "dog": 0}, "classes": NAMES},
        {"meta": {"CLASSES": tuple(NAMES)}},
        {"config": {"id2label": {"1": "car", "2": "cat", "0": "dog"}}},
        {"args": argparse.Namespace(class_names=NAMES, labels="train.csv")},
        {"classes": np.array(NAMES)},
        {"classes": list(np.array(NAMES))},
        {"class_to_idx": dict(zip(np.array(NAMES), np.arange(3), strict=True))},
        {"label_columns": PandasIndex()},
        {"classes": np.array(NAMES, dtype=object)},
    ],
)
def test_checkpoint_labels_override_data_order(cli, photos_csv, weights, metadata):
    torch.save({"model": weights, **metadata}, "weights.pth")
    cli(*IMPORT, "weights.pth", "--data", photos_csv)
    assert list(read_card(MODEL_PATH).labels) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(NAMES),
        str(NAMES),
        str(dict(enumerate(NAMES))),
        "dog, car, cat",
        '{"cat":2,"dog":0,"car":1}',
    ],
)
def test_import_reads_labels_from_safetensors_metadata(cli, weights, text):
    save_file(weights, "weights.safetensors", {"labels": text})
    cli(*IMPORT, "weights.safetensors")
    assert list(read_card(MODEL_PATH).labels) == NAMES


def test_import_rejects_conflicting_label_names(cli, weights):
    torch.save({"model": weights, "classes": NAMES, "labels": sorted(NAMES)}, "weights.pth")
    cli(*IMPORT, "weights.pth", fails="different label names under classes, labels")
    cli(*IMPORT, "weights.pth", "--labels", "a,b,c")
    assert read_card(MODEL_PATH).labels == ("a", "b", "c")


def test_find_label_names_ignores_unrelated_metadata():
    metadata = {"labels": [0, 1], "id2label": {0: "LABEL_0"}, "files": ["a"], "tags": ["run1"]}
    assert find_label_names(metadata | {"optimizer": {"names": ["conv1.weight"]}}) is None


def test_published_labels_use_mapping_keys_as_indices():
    config = {"label_names": {"10": "k", "0": "a", "2": "c"}, "num_classes": 12}
    names = get_published_labels(config)
    assert len(set(names)) == 12 and (names[0], names[2], names[10]) == ("a", "c", "k")


@pytest.mark.parametrize(
    ("backbone", "side", "mean"),
    [
        ("torchvision:efficientnet_b4", 380, 0.485),
        ("torchvision:efficientnet_v2_l", 480, 0.5),
        ("torchvision:inception_v3", 299, 0.485),
        ("resnet101", 224, 0.485),
        ("resnext50_32x4d", 224, 0.485),
    ],
)
def test_card_defaults_to_published_preprocessing(backbone, side, mean):
    card = create_checkpoint_card(backbone, NAMES, ImportOptions())
    assert card.size == (side, side) and card.mean[0] == mean


def test_fold_transform_input_matches_torchvision():
    mean, std, images = (0.1, 0.2, 0.3), (1.0, 0.5, 2.0), torch.rand(1, 3, 2, 2)
    transform = torchvision.models.Inception3._transform_input
    expected = transform(argparse.Namespace(transform_input=True), Normalize(mean, std)(images))
    assert torch.allclose(Normalize(*fold_transform_input(mean, std))(images), expected, atol=1e-6)


@pytest.mark.parametrize("transform_input", [True, False])
def test_import_selects_transform_input_by_score(cli, transform_input):
    torch.manual_seed(0)
    pixels = (255 * torch.rand(8, 3, 4, 4)).byte().repeat_interleave(8, 2).repeat_interleave(8, 3)
    ground_truth = torch.tensor([[(index >> bit) % 2 for bit in range(3)] for index in range(8)])
    rows = ["file,a,b,c"]
    for index, image in enumerate(pixels):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"{index}.png")
        rows.append(",".join(map(str, [f"{index}.png", *ground_truth[index].tolist()])))
    Path("test.csv").write_text("\n".join(rows))
    inputs = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(pixels / 255)
    network = torchvision.models.googlenet(
        num_classes=3, transform_input=transform_input, aux_logits=False, init_weights=False
    )
    head, network.fc = network.fc, torch.nn.Identity()
    torch.optim.swa_utils.update_bn([inputs], network)
    with torch.no_grad():
        head.weight.copy_((network.eval()(inputs).pinverse() @ (8.0 * ground_truth - 4)).T)
        network.fc = head
        torch.save(network.state_dict(), "weights.pth")
        command = ("model", "import", "weights.pth", "--backbone", "googlenet", "--size", 32)
        cli(*command, "--data", "test.csv")
        model = load_model_file(MODEL_PATH, torch.device("cpu"))
        assert torch.allclose(model.compute_logits(pixels / 255), network(inputs), atol=0.05)
    cli(
        *command,
        "--labels",
        "a,b,c",
        "--force",
        *([] if transform_input else ["--no-transform-input"]),
    )
    assert read_card(MODEL_PATH).mean == model.card.mean


@pytest.mark.parametrize(
    ("backbone", "side", "expected_shape"),
    [
        ("crossvit_tiny_240", 240, (14 * 14, 192)),
        ("coat_tiny", 64, (2 * 2, 152)),
        ("coat_lite_tiny", 64, (2 * 2, 320)),
        ("pit_ti_distilled_224", 64, (2 * 2, 256)),
    ],
)
def test_spatial_body_returns_only_patch_tokens(backbone, side, expected_shape):
    with torch.no_grad():
        body, width = create_body(backbone, (side, side), "none")
        assert body(torch.zeros(1, 3, side, side)).shape[1:] == expected_shape
    assert width == expected_shape[1]


def test_card_without_patch_tokens_only_keeps_class_token():
    old_card = ModelCard("ml-gcn", "pit_ti_224", ("a",), (64, 64), (0,) * 3, (1,) * 3, (0.5,))
    classifier, images = create_classifier(old_card).eval(), torch.rand(1, 3, 64, 64)
    assert torch.equal(classifier.extract_features(images), classifier.body.network(images))
    new_card = replace(old_card, patch_tokens_only=True)
    old_model, new_model = (
        create_file_backed_model(MODEL_PATH, card, classifier, torch.device("cpu"))
        for card in (old_card, new_card)
    )
    assert old_model.fingerprint != new_model.fingerprint


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"thresholds": np.float32([0.25, 0.5, 0.75])}, {"thresholds": (0.25, 0.5, 0.75)}),
        ({"thresholds": torch.tensor([0.25, 0.5, 0.75])}, {"thresholds": (0.25, 0.5, 0.75)}),
        ({"thresholds": {"car": 0.2, "Cat": 0.3, "dog": 0.1}}, {"thresholds": (0.1, 0.2, 0.3)}),
        ({"best_threshold": np.float64(0.3)}, {"thresholds": (0.3,) * 3}),
        ({"scheduler": {"threshold": 1e-4}, "mean": 0.8, "std": 0.1}, {}),
        ({"args": argparse.Namespace(img_size=48, input_size=None, mean=None)}, {"size": (48, 48)}),
        ({"hyper_parameters": {"image_size": 64, "crop_size": [3, 32, 48]}}, {"size": (32, 48)}),
        ({"mean": [51, 51, 51], "std": [255] * 3}, {"mean": (0.2,) * 3, "std": (1.0,) * 3}),
        ({"mean": [0, 0, 0], "std": [255] * 3}, {"mean": (0.0,) * 3, "std": (1.0,) * 3}),
        ({"thresholds": {1: 0.2, 2: 0.3, 0: 0.1}}, {"thresholds": (0.1, 0.2, 0.3)}),
        ({"threshold": 0.3, "thresholds": [0.3] * 3}, {"thresholds": (0.3,) * 3}),
        ({"thresholds": [], "img_size": [32, 48, 64], "hparams": {"input_size": 2048}}, {}),
    ],
)
def test_import_applies_settings_in_checkpoint(cli, weights, metadata, expected):
    torch.save({"model": weights, "classes": NAMES, **metadata}, "weights.pth")
    card = import_model("weights.pth", backbone="test_resnet").card
    default_card = create_checkpoint_card("test_resnet", NAMES, ImportOptions())
    assert replace(card, classifier_layer=None) == replace(default_card, **expected)


def test_import_options_override_settings_in_checkpoint(cli, weights):
    metadata = {"thresholds": [-1, 0, 2], "img_size": 48, "config": {"image_size": 64}}
    torch.save({"model": weights, "classes": NAMES, **metadata}, "weights.pth")
    cli(*IMPORT, "weights.pth", fails="--thresholds")
    cli(*IMPORT[:4], "weights.pth", "--thresholds", 0.4, fails="img_size, image_size")
    cli(*IMPORT, "weights.pth", "--thresholds", 0.4)
    card = read_card(MODEL_PATH)
    assert (card.size, card.thresholds) == ((32, 32), (0.4,) * 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"mean": 0.5}, (0.5, 0.4)), ({"std": 2}, (0.2, 2)), ({"value_range": (0, 255)}, (51, 102))],
)
def test_import_combines_options_with_stored_normalization(cli, weights, options, expected):
    torch.save({"model": weights, "mean": [51] * 3, "std": [102] * 3}, "weights.pth")
    card = import_model("weights.pth", backbone="test_resnet", labels=NAMES, **options).card
    assert (card.mean, card.std) == tuple((value,) * 3 for value in expected)


@pytest.mark.parametrize(("mean", "expected"), [([0.485, 0.456, 0.406], "on"), ([0.5] * 3, "off")])
def test_stored_imagenet_mean_keeps_transform_input_on(mean, expected):
    options = apply_stored_settings(ImportOptions(), {"mean": mean, "std": [0.25] * 3}, NAMES)
    card = create_checkpoint_card("inception_v3", NAMES, options)
    assert next(iter(_list_normalizations(card, options))).startswith(
        f"transform_input is {expected}"
    )


def test_import_rejects_mean_outside_value_range(cli, weights):
    torch.save({"model": weights, "classes": NAMES}, "weights.pth")
    command = (*IMPORT, "weights.pth", "--mean", "124,116,104", "--std", 58)
    cli(*command, fails="--value-range")
    cli(*command, "--value-range", "0,255")
