"""Every stage uses the model's preprocessing."""

import csv
import json
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors import safe_open
from torchvision.transforms import v2
from toys import read_hdf5

from mlat.api import MlatError, attack_images, load_model
from mlat.artifacts.model_file import hash_model_file, read_card, read_tensors, write_model
from mlat.data.preprocessing import Preprocessing
from mlat.models.input_conversion import convert_images
from mlat.report.summary import summarise
from mlat.report.views.gallery import select_examples

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
MODEL = Path("model.safetensors")
ATTACK = ("attack", "--method", "pgd", "--eps", 0.3, "--quantize", "--limit", 4)
ANY_FLIP = ("--type", "flip", "--goal", "mla-alpha", "--eligible", "all")
MODULE_SOURCE = """
import torch

def load():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear({features}, 3))
    module.labels = ["cat", "dog", "car"]
    module.input_size = 8
    module.preprocessing = {preprocessing}
    return module
"""


def read_format_version(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["format_version"]


def load_run_images(run, photos_csv, *steps):
    transform = v2.Compose([*steps, v2.PILToTensor()])
    names = [name.decode() if isinstance(name, bytes) else name for name in run["id"]]
    return torch.stack([transform(Image.open(photos_csv.parent / name)) for name in names])


@pytest.fixture
def network(cli):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3, zero_init_last=False).eval()
    torch.save(network.state_dict(), "w.pth")
    return network


@pytest.fixture
def import_checkpoint(cli, network, photos_csv):
    command = ("model", "import", "w.pth", "--backbone", "test_resnet", "--data", photos_csv)
    return lambda *options: cli(*command, "--size", 16, *options)


def test_version_1_model_keeps_its_fingerprint_and_version(tmp_path):
    source = FIXTURES / "imported.safetensors"
    stored_hashes = {read_hdf5(FIXTURES / "run.h5")["inputs"]["model"]}
    stored_hashes.add(read_hdf5(FIXTURES / "transfer.h5")["inputs"]["victim"])
    assert {hash_model_file(path) for path in FIXTURES.glob("*.safetensors")} == stored_hashes
    card = read_card(source)
    assert card.preprocessing == Preprocessing("stretch", "bilinear", channels="rgb")
    path = tmp_path / "copy.safetensors"
    write_model(path, card, read_tensors(source), 0, {})
    assert (read_format_version(path), hash_model_file(path)) == ("1", hash_model_file(source))
    cropped = replace(card, preprocessing=Preprocessing("crop", resize_size=(40, 40)))
    write_model(path, cropped, read_tensors(source), 0, {})
    assert (read_format_version(path), read_card(path)) == ("2", cropped)
    assert load_model(path).fingerprint == hash_model_file(path) != hash_model_file(source)


def test_stages_use_crop_channel_order_and_value_range(cli, import_checkpoint, network, photos_csv):
    import_checkpoint(
        *("--crop-fraction", 0.75, "--interpolation", "bicubic", "--channels", "bgr"),
        *("--value-range", "0,255", "--mean", "104,117,123"),
    )
    assert "bicubic resize to cover 21x21" in cli("model", "info").out
    (path,) = cli(*ATTACK, *ANY_FLIP).paths
    run = read_hdf5(path)
    resize = v2.Resize(21, v2.InterpolationMode.BICUBIC)
    clean = load_run_images(run, photos_csv, resize, v2.CenterCrop(16))
    assert np.array_equal(run["clean"], clean)
    expected = network(clean.flip(1) - torch.tensor([104.0, 117, 123]).view(3, 1, 1))
    assert np.allclose(run["clean_logits"], expected.detach(), rtol=1e-4, atol=1e-4)

    created = read_hdf5(path)["created"]
    assert cli(*ATTACK, *ANY_FLIP).paths == [path]
    assert read_hdf5(path)["created"] == created  # The run is reused, so it was not stale.

    cli("export", path)
    with Path("images/results.csv").open(encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    deploy = v2.Compose([resize, v2.CenterCrop(16), v2.PILToTensor()])
    deployed = [deploy(Image.open(Path("images", record["file"]))) for record in records]
    assert run["success"].any()
    assert np.array_equal(np.stack(deployed), run["clean"] + run["delta"])
    assert [record["success"] == "True" for record in records] == run["success"].tolist()

    (transfer_path,) = cli("transfer", path).paths
    assert np.allclose(read_hdf5(transfer_path)["logits"], run["logits"][run["success"]], atol=1e-3)


def test_grey_model_perturbation_has_one_channel(cli, training_arguments, import_checkpoint):
    cli("train", *training_arguments, "--channels", "grey", "--crop-fraction", 0.9)
    scores = json.loads(cli("model", "eval", "--json").out)
    assert scores["map"] == pytest.approx(read_card(MODEL).metrics["map"])
    import_checkpoint("-o", "colour.safetensors")
    (path,) = cli(*ATTACK, *ANY_FLIP, "--surrogate", "colour.safetensors").paths
    run = read_hdf5(path)
    assert run["delta"].shape == (4, 1, 32, 32) and run["success"].any()

    cli("export", path)
    assert {Image.open(image).mode for image in Path("images").rglob("*.png")} == {"L"}
    png_file = select_examples(summarise([path]))[0].png_files[1]
    Path("perturbation.png").write_bytes(png_file)
    assert Image.open("perturbation.png").mode == "L"
    result = cli("transfer", path, "--model", "colour.safetensors")
    assert "three equal channels" in " ".join(result.err.split())
    with pytest.raises(MlatError, match="1 channel"):
        attack_images(load_model(MODEL), torch.rand(1, 3, 32, 32))


def test_grey_gradient_matches_between_backends(cli, import_checkpoint):
    import_checkpoint("--channels", "grey")
    command = ("attack", "--method", "fgs", "--limit", 4, "--precision", "fp32", *ANY_FLIP)
    fused, autograd = (
        read_hdf5(cli(*command, "--backend", backend).paths[0])["delta"]
        for backend in ("fused", "autograd")
    )
    assert fused.any() and (fused == autograd).mean() > 0.99


def test_module_preprocessing_is_read_from_attribute_and_options(cli, photos_csv):
    preprocessing = {"crop_fraction": 0.5, "channels": "grey"}
    Path("grey_module.py").write_text(
        MODULE_SOURCE.format(features=64, preprocessing=preprocessing)
    )
    model = ("--model", "grey_module:load")
    options = ("--data", photos_csv, "--interpolation", "nearest", "--value-range", "-1,1")
    (targets_path,) = cli("targets", *model, *options, *ANY_FLIP, "--limit", 3).paths
    (path,) = cli("attack", targets_path, *model, "--method", "pgd").paths
    run = read_hdf5(path)
    resize = v2.Resize(16, v2.InterpolationMode.NEAREST)
    clean = load_run_images(run, photos_csv, v2.Grayscale(), resize, v2.CenterCrop(8))
    assert np.array_equal(run["clean"], clean)
    expected = resolve_name("grey_module:load")()(clean / 127.5 - 1)
    assert np.allclose(run["clean_logits"], expected.detach(), atol=1e-5)
    cli("export", path, *model)


def test_prediction_function_receives_exact_8_bit_values_in_bgr_order():
    def predict_scores(images):
        return np.asarray(images).astype(np.uint8)[:, :, 0, 0] - 100.0

    preprocessing = {"channels": "bgr", "value_range": (0, 255)}
    model = load_model(predict_scores, labels=["b", "g", "r"], size=1, preprocessing=preprocessing)
    levels = torch.arange(256.0)
    pixels = torch.stack([levels, 255 - levels, 0 * levels], 1)
    logits = model.compute_logits(pixels[:, :, None, None] / 255)
    assert torch.equal(logits.cpu(), pixels.flip(1) - 100)


def test_model_file_rejects_preprocessing_options(cli, import_checkpoint):
    import_checkpoint()
    assert read_format_version(MODEL) == "1"
    cli("targets", "--resize", "crop", fails="stores its preprocessing")


@pytest.mark.parametrize("size", [(9, 12), (30, 41)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_convert_images_matches_torch_interpolation_and_luma(size, interpolation):
    preprocessing = Preprocessing("crop", interpolation, (50, 50), channels="grey")
    card = read_card(FIXTURES / "imported.safetensors")
    images = torch.rand(2, 3, 20, 17, generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(v2.Grayscale()(images), size, mode=interpolation, antialias=True)
    converted = convert_images(images, replace(card, size=size, preprocessing=preprocessing))
    assert torch.allclose(converted, expected.clamp(0, 1), atol=2e-4)
