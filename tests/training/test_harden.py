"""`mlat train --adversarial`, from a model file and from a backbone."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file

from mlat import api
from mlat.artifacts.model_file import read_card
from mlat.models.architectures import ARCHITECTURES
from mlat.models.classifier import Classifier
from mlat.training.adversarial.trainer import AdversarialTrainer

MODEL, HARDENED = Path("model.safetensors"), Path("hardened.safetensors")
ONE_EPOCH = ("--adversarial", "2/255", "--epochs", 1)


@pytest.fixture(scope="module")
def source_path(photos_csv, tmp_path_factory):
    output = tmp_path_factory.mktemp("source") / MODEL
    options = {"backbone": "test_resnet", "pretrained": False, "size": 32, "augment": False}
    return api.train(data=photos_csv, epochs=8, batch_size=16, output=output, **options).path


@pytest.fixture
def source_cli(cli, source_path):
    """`cli`, in a directory whose model.safetensors is a link to a trained model."""
    MODEL.symlink_to(source_path)
    return cli


def test_recommended_commands_harden_and_compare_the_audited_model(cli, source_path, photos_csv):
    Path("my models").mkdir()
    shutil.copy(source_path, "my models/it's.safetensors")
    model = ("--model", "my models/it's.safetensors", "--data", photos_csv)
    audit = cli("audit", *model, "--eps", "24/255", "--limit", 8, "--seed", 3)
    lines = cli("report", pipe=audit.out).out.splitlines()
    training, comparison = (shlex.split(line)[1:] for line in lines if "hardened.safe" in line)
    assert training[:5] == ["train", "--from", model[1], "--adversarial", "24/255"]
    result = cli(*training, "--data", photos_csv, "--epochs", 12, "--batch-size", 16)
    assert "not robust" not in result.err and "collapsed" not in result.err
    paths = cli(*comparison[: comparison.index("|")]).paths
    assert paths[0] == audit.paths[0]
    audits = {item["model"]: item for item in api.summarise(paths)["audits"]}
    before, after = audits["it's"], audits["it's-hardened"]
    assert after["robust"][0]["map"] > before["robust"][0]["map"] + 0.2
    assert after["clean"]["map"] > 0.9


def test_harden_resumes_to_identical_weights_and_records_history(source_cli, monkeypatch):
    options = ("train", "--from", MODEL, "--adversarial", 0.5, "--norm", "l2", "--augment")
    options += ("--epochs", 2, "--clean-weight", 0.25)
    source_cli(*options, "-o", "uninterrupted.safetensors")
    validate = AdversarialTrainer.validate_robustness

    def validate_until_checkpoint(*arguments):
        if list(Path().glob("*.partial")):
            raise KeyboardInterrupt
        return validate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(AdversarialTrainer, "validate_robustness", validate_until_checkpoint)
        source_cli(*options, exits=130)
    result = source_cli(*options)
    assert "Resuming after epoch 1" in result.err and result.paths == [HARDENED]
    assert (
        api.load_model(HARDENED).fingerprint
        == api.load_model("uninterrupted.safetensors").fingerprint
    )
    card = read_card(HARDENED)
    scores = [item["robust_map"] for item in card.training["adversarial"]["history"]]
    assert scores[card.training["best_epoch"] - 1] == pytest.approx(max(scores), abs=1e-3)
    assert 0.5 not in card.thresholds
    text = source_cli("model", "info", HARDENED).out
    assert "L2 0.5, clean weight 0.25" in text and f"about {scores[1]:.3f} robust" in text


def test_harden_warns_if_robust_map_is_below_chance(source_cli):
    result = source_cli("train", "--from", MODEL, "--adversarial", 0.9, "--epochs", 1)
    assert "not robust at this budget" in result.err


def test_harden_reports_undefined_validation_map(source_cli, photos_csv):
    lines = photos_csv.read_text().splitlines()
    Path("labels.csv").write_text("\n".join(lines[:82] + lines[101:]))  # One validation image.
    data = ("--data", "labels.csv", "--images", photos_csv.parent)
    notes = source_cli("train", "--from", MODEL, *ONE_EPOCH, *data).err
    assert "mAP is undefined" in notes and "not robust" not in notes


@pytest.mark.parametrize("output", ["model.safetensors", "new/../model.safetensors", "hard-link"])
def test_harden_never_replaces_source(cli, source_path, output):
    shutil.copy(source_path, MODEL)
    Path("hard-link").hardlink_to(MODEL)
    Path("symlink").symlink_to(MODEL)
    for source in (MODEL, "symlink"):
        cli("train", "--from", source, *ONE_EPOCH, "-o", output, "--force", fails="never replaces")


def test_harden_keeps_imported_preprocessing_and_constant_output(cli, photos_csv):
    network = timm.create_model("resnet10t", num_classes=4, in_chans=1)
    network.fc.weight.data[2] = 0
    torch.save(network.state_dict(), "ckpt.pth")
    options = ("--labels", "dog,cat,car,bird", "--size", 16, "--channels", "grey")
    options += ("--backbone", "resnet10t", "--thresholds", 0.3, "--data", photos_csv)
    cli("model", "import", "ckpt.pth", *options)
    assert "no ground truth for bird" in cli("train", "--from", MODEL, *ONE_EPOCH).err
    source, hardened = api.load_model(MODEL), api.load_model(HARDENED)
    for name in ("labels", "size", "mean", "std", "preprocessing", "network"):
        assert getattr(hardened.card, name) == getattr(source.card, name)
    assert hardened.constant_outputs == (2,)
    assert [value == 0.3 for value in hardened.card.thresholds] == [False, False, True, True]


def test_harden_trains_abstract_outputs_of_extended_model(source_cli):
    source_cli("graph", "build", "--labels", "cat,dog,car")
    api.extend(MODEL, graph="wordnet.json", epochs=1, output="extended.safetensors")
    model = api.harden("extended.safetensors", adversarial=2 / 255, epochs=1, output=HARDENED)
    assert model.card.abstract == ("carnivore",) and model.card.graph
    before, after = load_file("extended.safetensors"), load_file(HARDENED)
    assert not torch.equal(before["head.added.weight"], after["head.added.weight"])


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_adversarial_training_updates_lowest_layer(
    cli, photos_csv, pretrained_weights, monkeypatch, arch
):
    monkeypatch.setattr("mlat.training.recipes.MIN_HEAD_STEPS", 0)
    Path("glove.txt").write_text("cat 1 0\ndog 0 1\ncar -1 0\n")
    options = ("--data", photos_csv, "--backbone", "test_resnet", "--size", 16, "--arch", arch)
    options += ("--glove", "glove.txt") if arch == "ml-gcn" else ()
    assert "Head epoch" in cli("train", *options, *ONE_EPOCH).err
    weight = next(api.load_model(MODEL).module.body.parameters())
    assert not torch.equal(weight, pretrained_weights["conv1.0.weight"])
    assert read_card(MODEL).training["adversarial"]["eps"] == 2 / 255


def test_harden_splits_batches_on_out_of_memory(source_cli, monkeypatch):
    extract_features = Classifier.extract_features

    def extract_with_limit(self, pixels):
        if len(pixels) > 5:  # The last batch, of 6 images, then ends with a single one.
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return extract_features(self, pixels)

    monkeypatch.setattr(Classifier, "extract_features", extract_with_limit)
    assert (
        "Out of memory" in source_cli("train", "--from", MODEL, *ONE_EPOCH, "--batch-size", 37).err
    )
    assert json.loads(source_cli("model", "eval", HARDENED, "--json").out)["map"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--adversarial 0", "--adversarial must be a budget above zero"),
        ("--adversarial nan", "--adversarial must be a budget above zero"),
        ("--adversarial 2", "Try 2/255"),
        ("--adversarial 1/255,2/255", "--adversarial takes a number"),
        ("--adversarial 0.1 --norm l1", "Unknown norm"),
        ("--adversarial 0.1 --clean-weight 2", "--clean-weight must be from 0 to 1"),
        ("--adversarial 0.1 --recipe paper1", "Unknown adversarial recipe"),
        ("--adversarial 0.1 --frozen", "Remove --frozen"),
        ("--adversarial 0.1 --from a --graph voc", "not both"),
        ("--adversarial 0.1 --from a --size 32", "--size has no effect with --from"),
        ("--adversarial 0.1 --from a", "There is no model file at a"),
        ("--norm l2", "--norm needs a budget"),
        ("--recipe pgd --from a", "--recipe pgd needs a budget"),
    ],
)
def test_adversarial_training_reports_invalid_option(cli, options, message):
    cli("train", *options.split(), fails=message)
