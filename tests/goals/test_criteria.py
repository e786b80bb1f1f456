"""The types `any` and `top-k`, against closed forms and brute force."""

import csv
import json
from pathlib import Path

import pytest
import torch
from channel_model import write_dataset
from toys import create_gray_images, create_linear_model, read_hdf5

from mlat.api import attack_images
from mlat.goals.criteria import create_criterion

SOURCE = ("--model", "channel_model:create_model", "--data", "photos")


@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
def test_any_succeeds_exactly_when_one_label_can_flip_within_budget(norm, dual_order):
    model, images = create_linear_model(8), create_gray_images(40)
    with torch.no_grad():  # The first label has the smallest margin, but is hard to flip.
        model[1].weight[0] *= 1e-4
        model[1].bias[0] = 1e-3 - 0.5 * model[1].weight[0].sum()
        distances = (model(images).abs() / model[1].weight.norm(dual_order, dim=1)).amin(1)
    eps = float(distances.sort().values[19:21].mean())
    result = attack_images(model, images, type="any", norm=norm, eps=eps, precision="fp32")
    assert torch.equal(result.success, distances < eps)
    assert torch.equal(((result.logits >= 0) != (result.clean_logits >= 0)).any(1), result.success)


def test_top_k_agrees_with_sorting():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(500, 7, generator=generator)
    attacked = torch.rand(500, 7, generator=generator) < 0.25
    for k in (1, 3):
        all_outputs = torch.ones_like(attacked)
        criterion = create_criterion("top-k", k, ~attacked, all_outputs, attacked, torch.zeros(7))
        expected = ~attacked.gather(1, logits.topk(k).indices).any(1)
        assert torch.equal(criterion.is_satisfied(logits), expected)


@pytest.mark.parametrize(("norm", "dual_order"), [("linf", 1), ("l2", 2)])
def test_top_k_succeeds_exactly_when_one_label_can_overtake_within_budget(norm, dual_order):
    model, images = create_linear_model(12), create_gray_images(40)
    with torch.no_grad():  # Only the first label is present.
        model[1].bias += torch.tensor([10.0] + [-10.0] * 11)
        logits, weights = model(images), model[1].weight
        gaps = logits[:, :1] - logits[:, 1:]
        distances = (gaps / (weights[1:] - weights[0]).norm(dual_order, dim=1)).amin(1)
    eps = float(distances.sort().values[19:21].mean())
    result = attack_images(model, images, type="top-k", k=1, norm=norm, eps=eps, precision="fp32")
    assert result.attacked.sum(1).eq(1).all() and torch.equal(result.success, distances < eps)


@pytest.mark.parametrize("method", ["auto", "pgd", "query"])
def test_top_k_removes_present_labels_from_highest_scores(method):
    model, images = create_linear_model(8), create_gray_images(8)
    result = attack_images(model, images, type="top-k", k=2, method=method, eps=0.1)
    assert result.eligible.sum() >= 6 and torch.equal(result.success, result.eligible)
    assert not result.attacked.gather(1, model(result.images).topk(2).indices).any()


def test_stored_runs_keep_their_criterion(cli):
    write_dataset([(1, 0, 0)] * 3)
    # Red can fall below green at 6/255, and any label can cross its threshold.
    options = ("--type", "any,top-k", "--k", "1,2", "--eps", "7/255", "--quantize")
    paths = cli("attack", *SOURCE, *options).paths
    assert [read_hdf5(path)["targets"]["nodes"] for path in paths] == [None, 1, 2]
    for index, path in enumerate(paths):
        (transfer,) = cli("transfer", path, "--model", "channel_model:create_larger_model").paths
        assert read_hdf5(transfer)["success"].all()
        assert not read_hdf5(transfer)["clean_success"].any()
        cli("export", path, "--model", "channel_model:create_model", "-o", f"export{index}")
        with next(Path(f"export{index}").glob("*.csv")).open() as file:
            assert [row["success"] for row in csv.DictReader(file)] == ["True"] * 3
    summary = json.loads(cli("report", *paths, "--format", "json").out)
    assert [run["successes"] for run in summary["runs"]] == [3, 3, 3] and not summary["sweeps"]
    page = cli("report", paths[2], "--format", "html").out
    assert "can remove the labels from the top 2" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--k 2", "--k has no effect"),
        ("--type top-k --k 3", "more than the 2"),
        ("--type any --goal mla-alpha", "--goal has no effect"),
        ("--type any --method jsma", "needs a goal with a target"),
    ],
)
def test_unusable_options_are_rejected(cli, options, message):
    write_dataset([(1, 0, 0)] * 3)
    cli("attack", *SOURCE, *options.split(), fails=message)
