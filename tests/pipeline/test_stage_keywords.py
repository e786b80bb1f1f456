"""The keywords of `api.attack`, `api.draw_targets` and `api.transfer`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from toys import read_hdf5

from mlat import api

pytestmark = pytest.mark.usefixtures("shapes_cli")


def test_attack_samples_the_same_targets_as_draw_targets_and_the_cli(shapes_cli):
    keywords = {"type": "flip", "nodes": 2, "limit": 3, "seed": 5}
    (targets,) = api.draw_targets(**keywords)
    runs = api.attack(targets, method="fgs", eps=0.01)
    assert api.attack(**keywords, method="fgs", eps=0.01) == runs
    arguments = "attack --type flip --nodes 2 --limit 3 --seed 5 --method fgs --eps 0.01"
    assert shapes_cli(*arguments.split()).paths == runs
    assert read_hdf5(*runs)["attacked"].sum(1).tolist() == [2, 2, 2]


def test_stages_accept_a_loaded_model():
    model = api.load_model()
    (targets,) = api.draw_targets(model=model, limit=3)
    (run,) = api.attack(targets, model=model, method="bim", eps=0.2, steps=5)
    (transfer,) = api.transfer(run, model=model)
    assert read_hdf5(transfer)["success"].sum() == read_hdf5(run)["success"].sum() > 0


def test_attack_uses_the_requested_backend(shapes_cli):
    for backend in ("autograd", "unfused"):
        result = shapes_cli("attack", "--method", "fgs", "--limit", 2, "--backend", backend)
        assert read_hdf5(*result.paths)["backend"] == backend


@pytest.mark.parametrize("keywords", [{"limit": 3}, {"seed": 0}, {"data": "shapes"}])
def test_attack_rejects_sampling_keywords_with_targets(keywords):
    with pytest.raises(api.MlatError, match=f"Remove `{next(iter(keywords))}`"):
        api.attack("targets.h5", **keywords)


def test_stages_accept_numpy_values_devices_and_iterators():
    keywords = {"type": "flip", "method": "bim", "step_size": 0.125}
    expected = api.attack(**keywords, nodes=[1, 2], limit=2, seed=3, steps=2, eps=[0.25, 0.5])
    runs = api.attack(
        **keywords | {"step_size": np.float32(0.125)},
        nodes=np.arange(1, 3),
        limit=np.int64(2),
        seed=np.int64(3),
        steps=np.int64(2),
        quantize=np.False_,
        eps=np.array([0.25, 0.5]),
        device=torch.device("cpu"),
    )
    assert runs == expected
    assert len(api.transfer(Path("runs").glob("*.h5"))) == 4


@pytest.mark.parametrize("keywords", [{"steps": 2.5}, {"limit": 2.5}, {"eps": "8/255"}])
def test_attack_rejects_keyword_of_wrong_type(keywords):
    with pytest.raises(api.MlatError, match=f"`{next(iter(keywords))}` must be"):
        api.attack(**keywords)
