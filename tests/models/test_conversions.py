"""A corrected converter redoes the library's conversions, and whatever goes wrong leaves a usable model."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from engine.base.background import AbandonedError
from engine.models import conversions
from engine.models.conversions import RECORD_NAME
from engine.models.folder import file_hashes, stamp_of
from engine.models.library import Library
from tests.support import ROOT, case, posix_only


def quietly(_):
    pass


@pytest.fixture
def library(home):
    return Library(home / "models")


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "tiny")


@pytest.fixture
def model(library, source, monkeypatch):
    """A model that converter 1 made, in an app that has converter 2."""
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 1)
    made = library.add(source, None, None, "cpu", quietly)
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 2)
    return made


def converter_of(folder):
    return json.loads((folder / RECORD_NAME).read_bytes())["converter"]


def converts(model):
    """Prepare the model as a newly started app would, and return whether that began a conversion."""
    progress = []
    assert Library(model.home.parent).prepare(model, "cpu", progress.append) == model.home / "cpu"
    return any(step.task == "convert" for step in progress)


def copies_of_the_weights(library):
    return len(list(library.root.rglob("*.data")))


def test_the_record_is_outside_a_cases_hashes_and_the_stamp(model):
    with_record = model.reference("cpu"), stamp_of(model.path)
    assert converter_of(model.path) == 1

    (model.path / RECORD_NAME).unlink()

    assert (model.reference("cpu"), stamp_of(model.path)) == with_record


@pytest.mark.parametrize("change", [quietly, Path.unlink, lambda path: path.write_text("{")])
def test_a_conversion_with_an_older_a_missing_or_a_damaged_record_is_redone_once(library, model, monkeypatch, change):
    change(model.path / RECORD_NAME)
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 1)
    assert not converts(model)

    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 2)

    assert [converts(model), converts(model)] == [True, False]
    assert (converter_of(model.path), copies_of_the_weights(library)) == (2, 1)


@pytest.mark.parametrize("record", [{"version": 1, "converter": 3}, {"version": 2, "converter": "unheard of"}])
def test_a_newer_releases_conversion_is_left_alone(model, record):
    (model.path / RECORD_NAME).write_text(json.dumps(record))

    assert not converts(model)
    assert json.loads((model.path / RECORD_NAME).read_bytes()) == record


def test_without_its_checkpoint_the_old_conversion_is_used_until_that_is_back(model, source):
    away = source.rename(source.with_name("unplugged"))
    assert not converts(model) and converter_of(model.path) == 1

    away.rename(source)
    assert converts(model)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), ValueError("our own bug")])
def test_a_failed_redo_keeps_the_old_conversion_and_waits_for_a_day_or_a_new_converter(
    library, model, monkeypatch, error
):
    def fail(*_):
        raise error

    before = stamp_of(model.path)
    with monkeypatch.context() as broken:
        broken.setattr("engine.models.convert.tensor.quantize", fail)
        assert [converts(model), converts(model)] == [True, False]
        monkeypatch.setattr(conversions, "CONVERTER_VERSION", 3)
        assert [converts(model), converts(model)] == [True, False]
    assert (stamp_of(model.path), converter_of(model.path), copies_of_the_weights(library)) == (before, 1, 1)

    monkeypatch.setattr(conversions, "RETRY_AFTER_S", -1)

    assert converts(model) and converter_of(model.path) == 3


def test_a_stopped_redo_is_not_counted_as_a_failure(library, model):
    def stop(_):
        raise AbandonedError

    with pytest.raises(AbandonedError):
        library.prepare(model, "cpu", stop)

    assert converter_of(model.path) == 1 and converts(model)


def test_a_model_that_is_removed_during_a_redo_stays_removed(library, model):
    library.prepare(model, "cpu", lambda step: step.done and model.home.exists() and library.remove(model.name))

    assert not model.home.exists() and copies_of_the_weights(library) == 0


def test_a_library_without_a_writable_workspace_keeps_the_old_conversion(library, model):
    (library.root / ".partial").touch()

    assert not converts(model) and converter_of(model.path) == 1


def test_a_swap_that_windows_refuses_is_finished_later_without_converting_again(library, model, monkeypatch):
    rename, before = os.rename, stamp_of(model.path)

    def refuse_the_loaded_folder(source, target):
        if Path(source) == model.home / "cpu":
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(source, target)

    with monkeypatch.context() as loaded:
        loaded.setattr(os, "rename", refuse_the_loaded_folder)
        assert [converts(model), converts(model)] == [True, False]
        assert stamp_of(model.path) == before

    assert not converts(model)
    assert (converter_of(model.path), copies_of_the_weights(library)) == (2, 1)


def test_two_apps_redo_a_conversion_only_once(model):
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(converts, [model, model])) == [False, True]


@posix_only
def test_a_redo_never_writes_to_the_files_that_a_worker_has_open(model):
    with (model.path / "model.onnx.data").open("rb") as loaded:
        before = os.fstat(loaded.fileno())
        assert converts(model)

        assert os.fstat(loaded.fileno()).st_mtime_ns == before.st_mtime_ns
        assert not os.path.samestat(before, (model.path / "model.onnx.data").stat())


@posix_only
async def test_a_chat_carries_on_across_a_redo(service, model, monkeypatch):
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 1)
    before = await service.ask(case(model.name))
    monkeypatch.setattr(conversions, "CONVERTER_VERSION", 2)

    after = await service.ask(case(model.name))

    assert (after.status, after.text, converter_of(model.path)) == ("ok", before.text, 2)


KILLED_REDO = """
import itertools, os, pathlib, sys
from engine.models import conversions, convert, library

conversions.CONVERTER_VERSION, steps = 2, itertools.count()

def die_at_the_chosen_step(event, _):
    if event in ("os.rename", "os.rmdir") and next(steps) == int(sys.argv[2]):
        os._exit(9)

models = library.Library(pathlib.Path(sys.argv[1]))
sys.addaudithook(die_at_the_chosen_step)
models.prepare(models.find("tiny"), "cpu", lambda _: None)
"""


def test_a_kill_at_any_step_leaves_a_whole_model_even_if_the_checkpoint_then_goes(library, model, source, tmp_path):
    whole, was_between_renames = file_hashes(model.path), False
    for step in itertools.count():
        killed = Library(shutil.copytree(library.root, tmp_path / f"killed at {step}"))
        status = subprocess.run([sys.executable, "-c", KILLED_REDO, killed.root, str(step)], cwd=ROOT).returncode
        if status == 0:
            break
        found, away = killed.find("tiny"), source.rename(source.with_name("unplugged"))
        was_between_renames |= not (found.home / "cpu").exists()

        assert status == 9 and file_hashes(found.path) == file_hashes(found.path_for("cpu")) == whole
        assert file_hashes(killed.prepare(found, "cpu", quietly)) == whole
        away.rename(source)
        converts(found)
        assert converter_of(found.home / "cpu") == 2
    assert was_between_renames


def test_what_a_killed_conversion_left_does_not_become_part_of_a_new_model(library, checkpoint):
    (leftover := library.root / ".partial" / "tiny" / "dml").mkdir(parents=True)
    (leftover / "model.onnx.data").touch()

    model = library.add(checkpoint, None, None, "cpu", quietly)

    assert sorted(path.name for path in model.home.iterdir()) == [".model.json", "cpu", "model.json"]
