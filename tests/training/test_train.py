import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from toys import GRADIENT_METHODS, read_hdf5

from mlat import api
from mlat.artifacts.filesystem import lock_output
from mlat.artifacts.model_file import read_card
from mlat.metrics import convert_thresholds_to_logits
from mlat.models.architectures import ARCHITECTURES
from mlat.models.classifier import Classifier
from mlat.models.loaders.model_file import load_model_file
from mlat.training.checkpoint import Checkpoint
from mlat.training.datasets import CachedDataset
from mlat.training.losses import compute_bce_loss
from mlat.training.optimization import compute_learning_rate
from mlat.training.recipes import Recipe, choose_recipe
from mlat.training.trainer import Trainer

CPU, MODEL = torch.device("cpu"), Path("model.safetensors")

PROBE = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def test_architectures_learn_reload_and_support_all_methods(cli, photos_csv):
    cli("graph", "build", "--labels", "cat,dog,car")
    logits = {}
    for arch in ARCHITECTURES:
        for backbone, graph in (("test_resnet", None), ("test_vit", Path("wordnet.json"))):
            model = api.train(
                data=photos_csv,
                graph=graph,
                arch=arch,
                backbone=backbone,
                size=32,
                epochs=12,
                batch_size=16,
                pretrained=False,
                augment=False,
                output=f"{arch}-{backbone}.safetensors",
            )
            assert model.card.metrics["map"] > 0.9, (arch, backbone)
            assert len(model.card.outputs) == (4 if graph else 3)
            logits[str(model.path)] = model.compute_logits(PROBE).tolist()
            goals = ("--type", "hide-all", "--eligible", "all", "--limit", 2)
            methods = ("--method", ",".join(GRADIENT_METHODS), "--steps", 2)
            attack = cli("attack", "--model", model.path, *goals, *methods)
            assert "slower" not in attack.err
            for run in map(read_hdf5, attack.paths):
                assert run["gradients"].all() and run["linf"].any()
    Path("wordnet.json").unlink()
    torch.save(PROBE, "probe.pt")
    script = (
        "import json, pathlib, torch; from mlat.api import load_model as load\n"
        "models = [load(p, device='cpu') for p in pathlib.Path().glob('*.safetensors')]\n"
        "probe = torch.load('probe.pt')\n"
        "print(json.dumps({m.path.name: m.compute_logits(probe).tolist() for m in models}))"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert json.loads(output) == logits


def test_train_resumes_to_identical_weights(cli, training_arguments, monkeypatch):
    options = [argument for argument in training_arguments if argument != "--no-augment"]
    cli("train", *options, "-o", "uninterrupted.safetensors")
    epochs, train_epoch = [], Trainer.train_epoch

    def train_epoch_and_interrupt(
        self, network, optimizer, dataset, recipe, epoch_index, *arguments
    ):
        epochs.append(epoch_index)
        yield from train_epoch(self, network, optimizer, dataset, recipe, epoch_index, *arguments)
        if len(epochs) == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "train_epoch", train_epoch_and_interrupt)
    cli("train", *options, exits=130)
    assert not MODEL.exists()
    cli("train", *options)
    assert epochs == [0, 1, 2, 3, 3, 4, 5, 6, 7]
    uninterrupted, resumed = load_file("uninterrupted.safetensors"), load_file(MODEL)
    assert all(torch.equal(uninterrupted[name], resumed[name]) for name in uninterrupted)
    assert not list(Path().glob("*.partial"))
    cli("train", *options, fails="--force")


@pytest.mark.parametrize(
    "options",
    [
        {"arch": "ml-gcn", "glove": "glove.txt"},
        {"frozen": True, "batch_size": 32},
        {"arch": "asl", "adversarial": 2 / 255},
    ],
)
def test_train_resumes_within_epoch_from_pretrained_weights(
    cli, photos_csv, pretrained_weights, monkeypatch, options
):
    monkeypatch.setattr("mlat.training.recipes.MIN_HEAD_STEPS", 0)
    Path("glove.txt").write_text("cat 1 0\ndog 0 1\ncar -1 0\n")
    options = {"data": photos_csv, "backbone": "test_resnet", "size": 16, "epochs": 2} | options
    expected = api.train(output="uninterrupted.safetensors", **options)
    save_state = Checkpoint.save_state

    def save_and_interrupt(self, state, *arguments):
        save_state(self, state, *arguments)
        if state["step"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "is_due", True)
    monkeypatch.setattr(Checkpoint, "save_state", save_and_interrupt)
    for _ in range(2):  # Once in each epoch.
        with pytest.raises(KeyboardInterrupt):
            api.train(**options)
    resumed = api.train(**options)
    assert (resumed.fingerprint, resumed.card) == (expected.fingerprint, expected.card)


def test_train_rejects_missing_test_images_before_training(cli, training_arguments, photos_csv):
    Path("labels.csv").write_text(photos_csv.read_text().replace(".png,test", "-absent.png,test"))
    data = ("--data", "labels.csv", "--images", photos_csv.parent)
    result = cli("train", *data, *training_arguments[2:], fails="None of the 20 images")
    assert "Epoch" not in result.err


def test_train_explains_single_image_batch_norm_error(cli, training_arguments):
    cli("train", *training_arguments, "--batch-size", 1, fails="Raise --batch-size or --size")


def test_train_rejects_locked_output(cli, training_arguments):
    with lock_output(MODEL, MODEL):
        cli("train", *training_arguments, fails="Another process is writing")


def test_train_restores_best_epoch(cli, training_arguments, monkeypatch):
    train_epoch = Trainer.train_epoch

    def corrupt_last_epoch(self, network, optimizer, dataset, recipe, epoch_index, *arguments):
        yield from train_epoch(self, network, optimizer, dataset, recipe, epoch_index, *arguments)
        if epoch_index == 7:
            network.head.weight.data.neg_()

    monkeypatch.setattr(Trainer, "train_epoch", corrupt_last_epoch)
    cli("train", *training_arguments)
    card = read_card(MODEL)
    assert card.training["best_epoch"] < 8 and card.metrics["map"] > 0.9


def test_train_ignores_test_split(cli, training_arguments, photos_csv):
    lines = photos_csv.read_text().splitlines()
    swapped = [
        line[:-5] + line[-5:].translate(str.maketrans("01", "10")) if ",test," in line else line
        for line in lines
    ]
    Path("other.csv").write_text("\n".join(swapped))
    cli("train", *training_arguments, "--tune-thresholds")
    cli(
        "train",
        "--data",
        "other.csv",
        "--images",
        photos_csv.parent,
        *training_arguments[2:],
        "--tune-thresholds",
        "-o",
        "other.safetensors",
    )
    first, second = (load_model_file(path, CPU) for path in (MODEL, Path("other.safetensors")))
    assert first.fingerprint == second.fingerprint
    assert first.card.metrics["map"] > second.card.metrics["map"] + 0.3


def test_tuned_thresholds_apply_to_attack_and_verify(cli, training_arguments):
    cli("graph", "build", "--labels", "cat,dog,car")
    cli("train", *training_arguments, "--graph", "wordnet.json", "--arch", "asl")
    threshold_logits = convert_thresholds_to_logits(read_card(MODEL).thresholds)
    run = read_hdf5(cli("attack", "--method", "ml-dp", "--goal", "mla-beta").paths[0])
    assert np.array_equal(
        run["target"], (run["clean_logits"] >= threshold_logits) ^ run["attacked"]
    )
    assert np.array_equal(
        run["success"], ((run["logits"] >= threshold_logits) == run["target"]).all(1)
    )
    assert not np.array_equal(run["success"], ((run["logits"] >= 0) == run["target"]).all(1))
    cat, dog, _, carnivore = (run["logits"] >= threshold_logits).T
    assert np.array_equal(
        read_hdf5(cli("verify").paths[0])["global_consistent"], carnivore == (cat | dog)
    )


def test_frozen_training_preserves_backbone_and_caches_features(
    cli, photos_csv, pretrained_weights, monkeypatch
):
    counts, extract_features = {}, Classifier.extract_features

    def count_images(self, pixels):
        counts[id(self)] = counts.get(id(self), 0) + len(pixels)
        return extract_features(self, pixels)

    monkeypatch.setattr(Classifier, "extract_features", count_images)
    cli(
        "train",
        "--data",
        photos_csv,
        "--arch",
        "ml-liw",
        "--backbone",
        "test_resnet",
        "--size",
        32,
        "--epochs",
        20,
    )
    weights = load_file(MODEL)
    assert all(
        torch.equal(weights[f"body.{name}"], tensor) for name, tensor in pretrained_weights.items()
    )
    assert sum(counts.values()) < 2 * 120
    assert read_card(MODEL).thresholds != (0.5,) * 3


def test_fine_tuning_updates_only_upper_layers(cli, photos_csv, pretrained_weights):
    cli("train", "--data", photos_csv, "--backbone", "test_resnet", "--size", 32, "--epochs", 1)
    weights = load_file(MODEL)
    updated_names = {
        name
        for name, tensor in pretrained_weights.items()
        if not torch.equal(weights[f"body.{name}"], tensor)
    }
    assert "layer4.0.bn2.weight" in updated_names and "conv1.0.weight" not in updated_names
    assert read_card(MODEL).thresholds == (0.5,) * 3


@pytest.mark.parametrize("arch", ["linear", "binary-relevance"])
def test_extend_preserves_existing_outputs(cli, training_arguments, arch):
    cli("train", *training_arguments, "--arch", arch, "-o", "plain.safetensors")
    cli("graph", "build", "--model", "plain.safetensors")
    cli("train", "--from", "plain.safetensors", "--graph", "wordnet.json")
    plain, extended = (load_model_file(path, CPU) for path in (Path("plain.safetensors"), MODEL))
    assert extended.card.abstract == ("carnivore",)
    assert torch.equal(extended.compute_logits(PROBE)[:, :3], plain.compute_logits(PROBE))
    predictions = read_hdf5(cli("targets", "--type", "extreme").paths[0])["clean_logits"] >= 0
    assert np.mean(predictions[:, 3] == (predictions[:, 0] | predictions[:, 1])) > 0.9
    cli(
        "train",
        "--from",
        MODEL,
        "--graph",
        "wordnet.json",
        "-o",
        "extended_twice.safetensors",
        fails="already has abstract",
    )


def test_ml_gcn_records_vector_source_and_loads_without_it(cli, training_arguments):
    Path("glove.txt").write_text("cat 1 0 0.5\ndog 0 1 0.5\ncar -1 0 1\n")
    assert (
        "from glove.txt"
        in cli("train", *training_arguments, "--arch", "ml-gcn", "--glove", "glove.txt").err
    )
    Path("glove.txt").unlink()
    assert json.loads(cli("model", "eval", "--json").out) == read_card(MODEL).metrics
    assert "label_vectors=glove.txt" in cli("model", "info").out


def test_train_reports_label_without_positives(cli, training_arguments, photos_csv):
    header, *rows = photos_csv.read_text().splitlines()
    Path("extra_label.csv").write_text(
        "\n".join([header + ",unicorn", *(row + ",0" for row in rows)])
    )
    result = cli(
        "train",
        "--data",
        "extra_label.csv",
        "--images",
        photos_csv.parent,
        *training_arguments[2:],
        "--tune-thresholds",
    )
    card = read_card(MODEL)
    assert "No training image has unicorn" in result.err
    assert card.metrics["ap"]["unicorn"] is None and card.metrics["map"] > 0.9


def test_train_merges_multiple_datasets(cli, training_arguments):
    result = cli(
        "train", *training_arguments, "--data", "shapes", "--epochs", 1, "--batch-size", 256
    )
    assert "4,080 images" in result.err and len(read_card(MODEL).labels) == 13
    assert json.loads(cli("model", "eval", "--json").out)["images"] == 620


def test_train_failure_writes_no_file(cli, training_arguments, photos_csv):
    Path("test_only.csv").write_text(
        photos_csv.read_text().replace("train", "test").replace("val", "test")
    )
    cli(
        "train",
        "--data",
        "test_only.csv",
        "--images",
        photos_csv.parent,
        fails="no images in its train split",
    )
    cli("train", *training_arguments, "--learning-rate", 1e30, fails="The loss became")
    assert [path.name for path in Path().iterdir()] == ["test_only.csv"]


def test_train_raises_after_failed_download(cli, photos_csv, monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm.models._builder, "load_pretrained", raise_connection_error)
    cli("train", "--data", photos_csv, fails="Couldn't get the pretrained weights of resnet18")
    assert not MODEL.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch gcn", "Unknown arch"),
        ("--backbone resnet19", "Unknown backbone"),
        ("--backbone resnet18.nothing", "Unknown backbone"),
        ("--recipe paper1", "paper1 has no linear model"),
        ("--epochs 0", "--epochs must be positive"),
        ("--size big", "--size takes pixels"),
        ("--size 99999", "--size must be from 1 to"),
        ("--graph absent.json", "mlat graph build"),
        ("--graph voc", "labels that the model would lack"),
        ("--glove words.txt", "--glove is for --arch ml-gcn"),
        ("--from a.safetensors", "--from needs --graph"),
        ("--data absent", "absent"),
    ],
)
def test_train_reports_invalid_option(cli, options, message):
    cli("train", *options.split(), fails=message)


@pytest.mark.parametrize(
    ("paper", "arch", "layout", "backbone", "batch_size", "rates"),
    [
        ("paper1", "ml-liw", "voc", "inception_v3", 32, {0: 1e-3, 99: 1e-3}),
        ("paper1", "ml-gcn", "voc", "resnet101", 32, {39.9: 0.01, 40: 1e-3, 80: 1e-4}),
        ("paper2", "asl", "voc", "tresnet_l", 150, {24: 1e-4, 50: 1e-5, 300: 1e-7}),
        ("paper2", "binary-relevance", "nuswide", "resnet101", 70, {25: 1e-5, 50: 1e-6}),
    ],
)
def test_paper_recipes_match_published_values(paper, arch, layout, backbone, batch_size, rates):
    recipe = choose_recipe(paper, arch, layout, 5000, frozen_arch=False)
    assert recipe.backbone.startswith(backbone) and timm.get_pretrained_cfg(recipe.backbone)
    assert (recipe.size, recipe.batch_size) == ((448, 448), batch_size)
    assert {epoch: compute_learning_rate(recipe, epoch) for epoch in rates} == pytest.approx(rates)


@pytest.mark.parametrize(("paper", "arch"), [("paper1", "ml-gcn"), ("paper2", "binary-relevance")])
def test_paper_recipes_run_at_small_scale(cli, training_arguments, paper, arch):
    cli("train", *training_arguments, "--recipe", paper, "--arch", arch, "--epochs", 2)
    assert read_card(MODEL).training["optimizer"] == {"paper1": "sgd", "paper2": "adam"}[paper]


def test_model_resolves_data_after_directory_move(cli, training_arguments, photos_csv):
    shutil.copytree(photos_csv.parent, "original/images")
    Path("original/images/labels.csv").rename("original/labels.csv")
    cli(
        "train",
        "--data",
        "original/labels.csv",
        "--images",
        "original/images",
        *training_arguments[2:],
        "-o",
        "original/model.safetensors",
    )
    Path("original").rename("moved")
    assert json.loads(cli("model", "eval", "moved/model.safetensors", "--json").out)["images"] == 20


def test_train_ignores_checkpoint_after_image_change(
    cli, training_arguments, photos_csv, monkeypatch
):
    shutil.copytree(photos_csv.parent, "dataset")
    options = ("train", "--data", "dataset", *training_arguments[2:])
    with monkeypatch.context() as patch:
        patch.setattr("mlat.pipeline.training_job.write_model", Mock(side_effect=KeyboardInterrupt))
        cli(*options, exits=130)
    shutil.copyfile("dataset/1.png", "dataset/0.png")
    assert "Resuming" not in cli(*options).err


def test_trainer_restores_global_generator():
    dataset = CachedDataset(np.arange(8), np.eye(8, dtype=np.float32))
    trainer = Trainer(np.eye(8, dtype=np.int8), compute_bce_loss, CPU, "fp32", 0, api.Watcher())
    head = torch.nn.Linear(8, 8)
    expected = torch.get_rng_state()
    trainer.fit_network(head, dataset, dataset, Recipe("test_resnet", 2, 0.1, dropout=0.5))
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize(
    ("options", "message"), [({"epoch": 3}, "Unknown training option"), ({"seed": -1}, "`seed`")]
)
def test_train_rejects_invalid_keyword(options, message):
    with pytest.raises(api.MlatError, match=message):
        api.train(**options)
