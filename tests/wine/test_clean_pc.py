"""What a PC has, or lacks, that a developer's does not."""

import ctypes
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import run
from engine.base import files, paths
from engine.providers import DeviceList, provider_of
from tests.support import ROOT, case
from tests.wine.machine import DISCRETE
from ui.startup import explain_import_error


def test_without_visual_cpp_the_runtime_gets_the_copy_that_came_with_qt(tmp_path):
    script = (
        "import ctypes, os, sys; os.environ['SYSTEMROOT'] = sys.base_prefix = sys.argv[1]\n"
        "import engine, onnxruntime_genai, _winapi\n"
        "print(_winapi.GetModuleFileName(ctypes.WinDLL('msvcp140')._handle))"
    )

    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, input=b"")

    assert b"shiboken6" in loaded


def test_a_rename_waits_for_a_scanner_to_close_the_file(tmp_path, monkeypatch):
    (tmp_path / "new").write_text("whole")
    scanner = (tmp_path / "new").open()
    with monkeypatch.context() as impatient, pytest.raises(PermissionError):
        impatient.setattr(files, "_SCANNER_PATIENCE_S", 0)
        files.rename(tmp_path / "new", tmp_path / "final")
    threading.Timer(0.3, scanner.close).start()

    assert files.rename(tmp_path / "new", tmp_path / "final").read_text() == "whole"


async def test_our_own_worker_is_not_counted_against_the_next_model(laptop, service, model, monkeypatch):
    laptop.install([DISCRETE])
    await service.ask(case(model, device="gpu:0", max_tokens=1, context=64))
    monkeypatch.setenv("RIG_TAKEN", "1064")  # of which the worker said that it holds 64
    gpu = DeviceList().resolve("gpu:0")

    budgets = [provider_of(gpu).budget_bytes(gpu, pid) >> 20 for pid in (None, service.host.worker_pid)]

    assert budgets[1] - budgets[0] == 64


async def test_a_worker_that_is_over_its_own_budget_says_so_once(laptop, service, model, monkeypatch):
    laptop.install([replace(DISCRETE, megabytes=50)])

    replies = [await service.ask(case(model, device="gpu:0", max_tokens=1, context=64), force=True) for _ in range(2)]

    assert [sum("Windows gives it 50 MB" in notice for notice in reply.notices) for reply in replies] == [1, 0]


def test_the_data_of_the_stores_python_is_found_where_it_really_is(tmp_path):
    real = tmp_path / "Packages/PythonSoftwareFoundation.Python.3.12_qbz5n2kfra8p0/LocalCache/Local/dmlchat"
    real.mkdir(parents=True)

    assert paths._on_windows(tmp_path / "dmlchat", "C:/Python312") == real
    (tmp_path / "dmlchat").mkdir()
    assert paths._on_windows(tmp_path / "dmlchat", "C:/Python313") == tmp_path / "dmlchat"


def test_smart_app_control_is_not_blamed_on_visual_cpp():
    blocked = "DLL load failed while importing QtCore: An Application Control policy has blocked this file."

    for error in ImportError(blocked), ctypes.WinError(4551):
        assert "Smart App Control" in explain_import_error(error) and "Visual C++" not in explain_import_error(error)
    assert "Visual C++" in explain_import_error(ctypes.WinError(1114))


def test_a_clone_in_a_deep_folder_is_told_so_before_anything_is_installed(monkeypatch):
    monkeypatch.setattr(run, "VENV", "C:\\" + "deep\\" * 20 + ".venv")

    with pytest.raises(SystemExit, match="path is too long"):
        run.check_depth()
