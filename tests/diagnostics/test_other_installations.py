"""`doctor` on another Python and on an app's folder. tests/wine/test_programs.py has real DLLs."""

import json
import shutil
import sys
import venv
from importlib import metadata

from tests.support import dmlchat, dmlchat_json
from tests.support.environment import bare_python


def statuses(checkup):
    return {test["device"]: test["status"] for test in checkup["self_tests"]}


def test_the_self_test_runs_in_the_other_python_and_its_packages_are_judged(tmp_path):
    python, site = bare_python(tmp_path / "venv")
    sound = dmlchat_json("doctor", "--python", tmp_path / "venv")
    (site / "onnxruntime_genai").mkdir()
    (site / "onnxruntime_genai" / "__init__.py").write_text(
        "raise ImportError('DLL load failed while importing onnxruntime_genai')"
    )
    (site / "onnxruntime_gpu-1.20.0.dist-info").mkdir()
    (site / "onnxruntime_gpu-1.20.0.dist-info" / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.20.0\n")

    broken = dmlchat_json("doctor", "--python", python, status=1)

    assert (sound["findings"], statuses(sound)["cpu"], statuses(broken)["cpu"]) == ([], "passed", "failed")
    assert [finding["id"] for finding in broken["findings"]] == ["provider-not-in-build", "dll-load-failed"]


def test_a_python_with_plain_onnx_runtime_runs_a_graph_and_one_without_runs_nothing(tmp_path):
    venv.create(tmp_path / "empty")
    python, site = bare_python(tmp_path / "plain")
    (site / "borrowed.pth").unlink()
    for package in map(metadata.distribution, ("numpy", "onnxruntime")):
        for top in {file.parts[0] for file in package.files} - {".."}:
            (site / top).symlink_to(package.locate_file(top))

    plain, empty = (
        dmlchat_json("doctor", "--python", python),
        dmlchat_json("doctor", "--python", tmp_path / "empty", status=1),
    )

    assert statuses(plain)["cpu"] == "passed" and any("pybind11_state" in row["name"] for row in plain["versions"])
    assert set(statuses(empty).values()) == {"not run"} and "no ONNX Runtime" in empty["findings"][0]["title"]
    assert "did not start as Python" in dmlchat("doctor", "--python", shutil.which("true") or sys.executable).stderr


def test_an_apps_folder_is_judged_by_its_deps_json_and_by_what_it_lacks(tmp_path):
    (app := tmp_path / "app").mkdir()
    assert "holds neither" in dmlchat("doctor", "--folder", app).stderr
    names = (
        "Microsoft.ML.OnnxRuntimeGenAI.DirectML/0.5.2",
        "Microsoft.ML.OnnxRuntime/1.20.1",
        "Microsoft.ML.OnnxRuntime.Managed/1.20.1",
    )
    (app / "App.deps.json").write_text(json.dumps({"libraries": {name: {} for name in names}}), encoding="utf-16")
    (app / "onnxruntime.dll").write_text("version https://git-lfs")

    checkup = dmlchat_json("doctor", "--folder", app, status=1)

    assert [each["id"] for each in checkup["findings"]] == [
        "provider-not-in-build",
        "dll-load-failed",
        "feature-level-unsupported",
    ]
    assert set(statuses(checkup).values()) == {"not run"}
    assert max(map(len, dmlchat("doctor", "--folder", app).stdout.splitlines())) <= 120
