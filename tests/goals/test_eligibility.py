"""Which images and labels are attacked by default, and what the files record about the sample."""

from pathlib import Path

from channel_model import write_dataset
from toys import read_hdf5

from mlat.artifacts.result_reader import SampleInfo, read_result

SOURCE = ("--model", "channel_model:create_model", "--data", "photos")

# The model predicts red and green for each: correct, one false positive, one false negative, wrong.
GROUND_TRUTH = [(1, 1, 0), (1, 0, 0), (1, 1, 1), (0, 0, 1)]


def draw_goals(cli, *options):
    file = read_hdf5(cli("targets", *SOURCE, *options).paths[0])
    rows = zip(file["id"], file["attacked"].tolist(), file["target"].tolist(), strict=True)
    return {int(Path(name).stem): (attacked, target) for name, attacked, target in rows}


def test_only_correctly_predicted_labels_are_attacked(cli):
    write_dataset([(1, 1, 0)] * 4, GROUND_TRUTH)
    for seed in range(4):
        goals = draw_goals(cli, "--seed", seed)
        assert set(goals) == {0, 1, 2} and goals[1] == ([1, 0, 0], [0, 1, 0])
    assert set(draw_goals(cli, "--type", "random")) == {0, 1}
    assert set(draw_goals(cli, "--type", "reduction", "--label", "green")) == {0, 2}
    assert set(draw_goals(cli, "--type", "augmentation", "--label", "blue")) == {0, 1}
    assert draw_goals(cli, "--type", "hide-all") == {
        0: ([1, 1, 0], [0, 0, 0]),
        1: ([1, 0, 0], [0, 0, 0]),
        2: ([1, 1, 0], [0, 0, 0]),
    }
    assert draw_goals(cli, "--type", "extreme") == {
        0: ([1, 1, 1], [0, 0, 1]),
        1: ([1, 0, 1], [0, 1, 1]),
        2: ([1, 1, 0], [0, 0, 0]),
    }
    assert set(draw_goals(cli, "--eligible", "correct")) == {0}
    assert set(draw_goals(cli, "--eligible", "all")) == {0, 1, 2, 3}


def test_unknown_ground_truth_is_not_a_misprediction(cli):
    write_dataset([(1, 1, 0)] * 3, [(1, 1, 0), (1, -1, 0), (1, 0, 1)])
    options = ("--unknown-value=-1", "--type", "reduction", "--label", "green")
    assert set(draw_goals(cli, *options)) == {0, 1}


def test_data_with_other_labels_is_attacked_without_ground_truth(cli):
    write_dataset([(1, 1, 0)] * 4, GROUND_TRUTH, labels=["cat", "dog", "car"])
    result = cli("targets", *SOURCE)
    file = read_hdf5(result.paths[0])
    assert len(file["id"]) == 4 and file["targets"]["eligible"] == "all"
    assert "none of the model's labels" in result.err
    cli("targets", *SOURCE, "--eligible", "correct", fails="matched by name")


def test_run_and_transfer_store_the_sample(cli):
    write_dataset([(1, 1, 0)] * 6, GROUND_TRUTH + GROUND_TRUTH[:2])
    Path("photos/4.bmp").write_text("damaged")
    (run_path,) = cli("attack", *SOURCE, "--method", "fgs", "-o", "deep/er/run.h5").paths
    result = cli("transfer", run_path, "--model", "channel_model:create_larger_model")
    assert "resized from 8x8 to 11x11" in result.err
    assert "resized" not in cli("transfer", run_path, *SOURCE[:2]).err
    with read_result(run_path) as run, read_result(result.paths[0]) as transfer:
        assert run.sample == SampleInfo(5, 4, 1, run.sample.data_hash, ["../../photos"])
        assert transfer.sample == SampleInfo(5, 4, 1, run.sample.data_hash, ["../photos"])
        assert run.created < transfer.created
        assert [Path(name).name for name in run.model_sources] == ["channel_model.py"]


def test_reused_run_records_a_requested_type_without_targets(cli):
    write_dataset([(1, 1, 0), (1, 0, 1)])
    options = ("attack", *SOURCE, "--method", "fgs", "--type")
    (path,) = cli(*options, "hide-all").paths
    assert cli(*options, "augmentation,hide-all", "--label", "red").paths == [path]
    assert read_hdf5(path)["requested"] == ["augmentation:red", "hide-all"]


def test_constant_output_is_neither_attacked_nor_constrained(cli):
    write_dataset([(1, 1, 0), (1, 0, 1)])
    options = ("attack", "--model", "channel_model:create_model_with_constant_output", *SOURCE[2:])
    result = cli(*options, "--type", "hide-all,extreme,hide-single", "--method", "bim")
    assert "No input changes the output for unused" in result.err
    for run in map(read_hdf5, result.paths):
        assert run["success"].tolist() == [True, True]
        assert not (run["attacked"] | run["constrained"])[:, 3].any()
    cli(*options, "--type", "reduction", "--label", "unused", fails="is constant")
