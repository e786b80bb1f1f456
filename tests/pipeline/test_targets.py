import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toys import read_hdf5

from mlat.artifacts.graph_file import read_graph
from mlat.data.synthetic import generate_shapes as shapes_data
from mlat.hierarchy.consistency import Hierarchy
from mlat.models.base import score_pixels

LABEL_COUNT = 10


def run_targets(cli, *options):
    return [read_hdf5(path) for path in cli("targets", *options).paths]


def count_flips(file):
    predictions = file["clean_logits"] >= 0
    assert np.array_equal(file["target"], predictions ^ file["attacked"])
    hidden, added = ((file["attacked"] & mask).sum(1) for mask in (predictions, ~predictions))
    return predictions[:, :LABEL_COUNT].sum(1), hidden, added


def test_targets_flip_the_outputs_of_each_type(shapes_cli):
    names = "hide-single,hide-all,random,extreme,reduction,augmentation"
    files = run_targets(
        shapes_cli, "--type", names, "--label", "Star", "--limit", 30, "--eligible", "correct"
    )
    hide_single, hide_all, random, extreme, reduction, augmentation = map(count_flips, files)
    assert (hide_single[0] >= 2).all() and (hide_single[1] == 1).all() and not hide_single[2].any()
    assert np.array_equal(hide_all[0], hide_all[1]) and not hide_all[2].any()
    assert (random[1] == 1).all() and (random[2] == 1).all()
    assert (extreme[1] + extreme[2] == LABEL_COUNT).all()
    assert reduction[1].all() and not reduction[2].any()
    assert augmentation[2].all() and not augmentation[1].any()
    data = shapes_data()
    for file in files:
        rows = file["id"].astype(int)
        assert len(rows) == 30 and np.isin(rows, data.splits["test"]).all()
        assert np.array_equal(
            file["clean_logits"][:, :LABEL_COUNT] >= 0, data.ground_truth[rows] > 0
        )
        assert (
            file["constrained"][:, :LABEL_COUNT].all()
            and not file["constrained"][:, LABEL_COUNT:].any()
        )
    for file in files[4:]:
        assert set(file["labels"][file["attacked"].any(0)]) == {"star"}


def test_targets_apply_each_goal(shapes_cli):
    goals = "mla-alpha,mla-beta,gmla-alpha,gmla-beta"
    alpha, beta, graph_alpha, graph_beta = files = run_targets(
        shapes_cli, "--type", "hide-nodes", "--nodes", 2, "--goal", goals, "--limit", 40
    )
    predictions, attacked = alpha["clean_logits"] >= 0, alpha["attacked"]
    hierarchy = Hierarchy(read_graph("wordnet.json"), list(alpha["labels"]))
    assert all(np.array_equal(file["attacked"], attacked) for file in files)
    assert ((attacked & predictions).sum(1) == 2).all() and attacked[:, LABEL_COUNT:].any()
    assert np.array_equal(alpha["constrained"], attacked)
    assert beta["constrained"].all() and np.array_equal(beta["target"], predictions ^ attacked)
    assert graph_beta["constrained"].all() and hierarchy.is_consistent(graph_beta["target"]).all()
    assert not (graph_beta["target"] & (attacked | ~predictions)).any()
    assert np.array_equal(graph_alpha["constrained"], graph_beta["target"] != predictions)


def test_targets_with_smaller_limit_are_a_prefix(shapes_cli):
    (small_sample,) = run_targets(shapes_cli, "--limit", 5, "--batch-size", 3)
    large_sample, _ = run_targets(shapes_cli, "--limit", 25, "--type", "hide-single,random")
    (other,) = run_targets(shapes_cli, "--limit", 5, "--seed", 1)
    for name in ("id", "attacked", "clean", "digest"):
        assert np.array_equal(small_sample[name], large_sample[name][:5])
    assert set(small_sample["id"]) != set(other["id"])


def test_targets_stop_scoring_at_the_limit(shapes_cli, monkeypatch):
    scored = []

    def record_pixels(model, pixels):
        scored.extend(pixels)
        return score_pixels(model, pixels)

    monkeypatch.setattr("mlat.pipeline.targets_builder.score_pixels", record_pixels)
    (file,) = run_targets(shapes_cli, "--limit", 7)
    assert len(scored) == len(file["examined_logits"]) > 7
    assert np.array_equal(scored[-1], file["clean"][-1])


def test_targets_report_fewer_eligible_images_than_the_limit(shapes_cli):
    result = shapes_cli("targets", "--type", "reduction", "--label", "star", "--limit", 500)
    assert f"only {len(read_hdf5(result.paths[0])['id'])} of the 600 test images" in result.err


def test_targets_fail_without_eligible_images(shapes_cli):
    shapes_cli(
        "targets", "--type", "hide-nodes", "--nodes", 12, fails="None of the 600 test images"
    )
    assert not list(Path("targets").iterdir())


def test_targets_accept_unlabelled_images_and_report_unreadable_ones(shapes_cli, photos_csv):
    Path("mine").mkdir()
    for number in range(4):
        shutil.copy(photos_csv.parent / f"{number}.png", "mine")
    Path("mine/cut.png").write_bytes(Path("mine/0.png").read_bytes()[:200])
    result = shapes_cli("targets", "--data", "mine", "--type", "extreme")
    before = read_hdf5(result.paths[0])
    assert len(before["id"]) == 4 and "cut.png" in result.err
    Image.new("RGB", (9, 9), "red").save("mine/0.png")
    (after,) = run_targets(shapes_cli, "--data", "mine", "--type", "extreme")
    assert (before["digest"] != after["digest"]).sum() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--type hide-singel", "Did you mean 'hide-single'"),
        ("--type reduction", "'person' by default, which this model lacks"),
        ("--type reduction --label stra", "Did you mean 'star'"),
        ("--label star", "--label has no effect"),
        ("--nodes 2", "--nodes has no effect"),
        ("--goal beta", "Unknown goal"),
        ("--limit 0", "--limit must be at least 1"),
        ("--split spare", "no images in a spare split"),
        ("--type hide-all,random -o one.h5", "Name a directory"),
    ],
)
def test_targets_reject_invalid_options(shapes_cli, options, message):
    shapes_cli("targets", *options.split(), fails=message)
