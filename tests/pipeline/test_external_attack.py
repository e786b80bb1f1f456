"""An attack in a user's own file works in every stage, like a built-in one."""

import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toys import read_hdf5

from mlat import api
from mlat.artifacts.result_writer import RowWriter
from mlat.attacks import registry

SOURCE = """
from dataclasses import dataclass

import torch

from mlat.api import register_attack


@dataclass(frozen=True)
class Options:
    level_count: int = 1


@register_attack("brighten", options=Options)
def addLevels(context, config):
    delta = torch.full_like(context.images, config.options.level_count / 255)
    context.record_final(context.project(delta))
"""
METHOD = "MyAttacks:addLevels"
ARGUMENTS = ("attack", "--method", METHOD, "--limit", 6, "--batch-size", 2)


def write_module(source):
    Path("MyAttacks.py").write_text(source)
    sys.modules.pop("MyAttacks", None)
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def attack_module(shapes_cli, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    write_module(SOURCE)
    yield
    sys.modules.pop("MyAttacks", None)


def assert_shifted(path, level_count):
    run = read_hdf5(path)
    clean = run["clean"].astype(int)
    assert len(clean) == 6
    assert np.allclose(run["delta"], (clean + level_count).clip(0, 255) - clean, atol=0.01)


def test_external_attack_accepts_its_option_and_is_reported(shapes_cli):
    (default_path,) = shapes_cli(*ARGUMENTS).paths
    (path,) = shapes_cli(*ARGUMENTS, "--option", "level-count=3").paths
    assert_shifted(default_path, 1)
    assert_shifted(path, 3)
    runs = json.loads(shapes_cli("report", "runs", "--format", "json").out)["runs"]
    assert [run["method"] for run in runs] == ["brighten"] * 2
    assert {run["settings"]["level_count"] for run in runs} == {1, 3}
    assert len({run["name"] for run in runs}) == 2


def test_external_attack_produces_same_run_from_api_and_cli(shapes_cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    paths = api.attack(method=METHOD, method_options={"level_count": 2}, limit=6)
    assert_shifted(*paths, 2)
    result = shapes_cli(*ARGUMENTS, "--option", "level_count=2")
    assert result.paths == paths
    assert "finished earlier" in result.err


def test_external_attack_resumes_a_partial_run(shapes_cli, monkeypatch):
    write_batch, written_rows = RowWriter.write_batch, []

    def interrupt_write_once(writer, row_count, rows, **columns):
        write_batch(writer, row_count, rows, **columns)
        written_rows.extend(rows)
        if len(written_rows) == len(rows):
            raise KeyboardInterrupt

    monkeypatch.setattr(RowWriter, "write_batch", interrupt_write_once)
    shapes_cli(*ARGUMENTS, exits=130)
    result = shapes_cli(*ARGUMENTS)
    assert "after 2 of 6" in result.err
    assert sorted(written_rows) == list(range(6))
    assert_shifted(*result.paths, 1)


def test_external_attack_creates_new_run_after_source_edit(shapes_cli):
    (old_path,) = shapes_cli(*ARGUMENTS).paths
    write_module(SOURCE.replace("config.options", "-config.options"))
    (new_path,) = shapes_cli(*ARGUMENTS).paths
    assert_shifted(old_path, 1)
    assert_shifted(new_path, -1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--option level_count", "NAME=VALUE"),
        ("--option level_count=many", "must be int"),
        ("--option levels=2", "It has: level_count"),
        ("--option level_count=2 --option level_count=3", "both '2' and '3'"),
        ("--backend fast", "Unknown backend"),
    ],
)
def test_attack_rejects_invalid_options_before_sampling(shapes_cli, arguments, message):
    shapes_cli(*ARGUMENTS, *arguments.split(), fails=message)
    assert not Path("targets").exists()


HELPER_SOURCE = """
import torch
import helper_module
from helper_module import get_sign

def add_levels(context, config):
    delta = torch.full_like(context.images, get_sign() * helper_module.LEVEL_COUNT / 255)
    context.record_final(context.project(delta))
"""


def test_external_attack_creates_new_run_after_edit_of_imported_module(shapes_cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_attack(level_count, sign, *, reloads):
        Path("helper_module.py").write_text(
            f"LEVEL_COUNT = {level_count}\ndef get_sign(): return {sign}\n"
        )
        if reloads:
            sys.modules.pop("helper_module", None)
            write_module(HELPER_SOURCE)
        return shapes_cli("attack", "--method", "MyAttacks:add_levels", "--limit", 6).paths[0]

    assert_shifted(run_attack(1, 1, reloads=True), 1)
    for level_count, sign in ((2, 1), (2, -1)):
        run_attack(level_count, sign, reloads=False)  # The earlier code is still loaded.
        assert_shifted(run_attack(level_count, sign, reloads=True), level_count * sign)
    del sys.modules["helper_module"]


@pytest.mark.parametrize(
    ("create_settings", "read_settings"),
    [
        (lambda count: {"count": [count]}, lambda settings: settings["count"][0]),
        (lambda count: SimpleNamespace(count=count), lambda settings: settings.count),
        (torch.tensor, int),
        (np.float32, int),
    ],
)
def test_closures_with_different_settings_create_different_runs(create_settings, read_settings):
    def create_method(settings):
        def add_levels(context, config):
            delta = torch.full_like(context.images, read_settings(settings) / 255)
            context.record_final(context.project(delta))

        return add_levels

    methods = [create_method(create_settings(count)) for count in (1, 2)]
    for count, method in enumerate(methods, 1):
        assert_shifted(*api.attack(method=method, limit=6), count)
    with pytest.raises(api.MlatError, match="Two different methods are named"):
        api.attack(method=methods, limit=6)
