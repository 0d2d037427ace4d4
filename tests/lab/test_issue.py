"""What the lab's tools find out ends in one issue, and a report can bring its model along."""

import io
import json
import subprocess
import sys
import zipfile

import pytest
from msgspec.structs import replace

from engine.base.errors import UserError
from engine.case import DeviceInUse, ExitStatus, Message, Outcome
from engine.diagnostics.lab_notes import LabNotes, notes_for
from engine.diagnostics.last_run import Run
from engine.diagnostics.report_model import unpack_model
from engine.diagnostics.repro import script_for
from engine.lab.job import Job
from engine.lab.replay import replay_case
from engine.lab.shrink import Shrinker
from tests.support import case, dmlchat_json


@pytest.fixture
def failing(tiny, tmp_path):
    path = tmp_path / "case.json"
    dmlchat_json(
        "ask",
        "My secret plan for today",
        "--model",
        tiny,
        "--top-k",
        10**6,
        "--max-tokens",
        2,
        "--backend",
        "genai",
        "--save-case",
        path,
    )
    return path


def test_replay_and_shrink_end_in_one_issue_whose_script_fails_alone(failing, tiny, tmp_path):
    dmlchat_json("replay", failing, "--repeat", 2, status=1)
    dmlchat_json("shrink", failing, "--out", tmp_path / "small" / "case.json")

    reported = dmlchat_json("report", "--out", tmp_path / "r.zip")

    issue, script = reported["issue"], zipfile.ZipFile(reported["path"]).read("repro.py").decode()
    headings = (
        "**Describe the bug**",
        "**To Reproduce**",
        "**Expected behavior**",
        "**Desktop",
        "**Additional context**",
    )
    assert [issue.index(each) for each in headings] == sorted(issue.index(each) for each in headings)
    for part in (
        "top_k (1000000)",
        script.strip(),
        '"vocab_size"',
        "in 2 of 2 runs",
        "matter: top_k",
        "onnxruntime-genai==",
    ):
        assert part in issue
    assert "worker" not in issue.lower() and "DML Chat" not in issue
    alone = subprocess.run(
        [sys.executable, "-I", "-", tiny], input=script.replace("__file__", "'.'"), capture_output=True, text=True
    )
    assert "top_k (1000000)" in alone.stderr


async def test_a_run_that_succeeds_keeps_the_notes_on_the_latest_failure(job, tiny, home):
    failed, notes = Run(case=case(tiny), outcome=Outcome(status="crash")), LabNotes(bisect=["It broke."])
    await job.conclude(failed, notes)

    await replay_case(job, case(tiny), None)

    assert notes_for(home, failed, failed.outcome) == notes


async def test_no_script_is_written_for_a_python_without_genais_package(job, tiny):
    with pytest.raises(UserError, match="No onnxruntime-genai package"):
        await script_for(case(tiny), Outcome(status="crash"), job.library, job.devices, {"numpy": "2.0.0"})


def test_the_script_holds_the_prompts_tokens_only_if_asked(failing, tmp_path):
    def tokens(*options):
        path = dmlchat_json("report", "--case", failing, "--out", tmp_path / "r.zip", *options)["path"]
        assert json.loads(zipfile.ZipFile(path).read("report.json"))["private_script"] is None
        return zipfile.ZipFile(path).read("repro.py").decode().partition("TOKENS = ")[2].partition("]")[0]

    public, private = tokens(), tokens("--include-prompts")

    assert public != private and public.count(",") == private.count(",") > 10


@pytest.mark.parametrize("part", ["whole", "graph"])
def test_a_report_brings_its_model_to_a_computer_that_lacks_it(failing, tiny, tmp_path, monkeypatch, part):
    path = dmlchat_json("report", "--case", failing, "--out", tmp_path / "r.zip", "--include-model", part)["path"]
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "another"))

    replayed = dmlchat_json("replay", path, status=1)
    sound = dmlchat_json("matrix", path, "--vary", "top_k=1")

    sample = (tiny / "model.onnx.data").read_bytes()[4000:4064]
    packed = b"".join(map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist()))
    assert replayed["verdict"] == "reproduced" and sound["cells"][0]["status"] == "ok"
    assert (sample in packed, "random ones" in str(replayed["notices"])) == (part == "whole", part == "graph")


def test_only_a_models_own_kinds_of_file_are_unpacked_and_only_into_its_folder(tmp_path):
    def report(members):
        with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        (tmp_path / "r.zip").write_bytes(data.getvalue())
        return tmp_path / "r.zip"

    names = "model/a.json", "model/../b.json", "model/..\\c.json", "model/ops.dll", "model/con.json", "model/x/d.json"

    folder, _ = unpack_model(report(dict.fromkeys(names, b"{}")), tmp_path / "lab")

    assert [path for path in tmp_path.rglob("*.*") if path.suffix != ".zip"] == [folder / "a.json"]
    with pytest.raises(UserError, match="passes the limit"):
        unpack_model(report({"model/big.data": bytes(50 * 2**20)}), tmp_path / "lab")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a computer without DirectML")
async def test_a_failure_on_directml_cannot_be_tested_without_it(job, tiny):
    theirs = Outcome(status="error", stage="prefill", error="80070057", device=DeviceInUse("gpu:0", "A GPU", "dml", ""))

    assert str(await replay_case(job, case(tiny), theirs)) == "Cannot be tested here"


async def test_a_failure_that_wavers_is_repeated_and_no_option_is_blamed_for_it(job, tiny, tmp_path, monkeypatch):
    """This stands in for a damaged heap: every third run ends well, and the others crash in one of two stages."""

    async def run(self, *_):
        self.runs += 1
        crash = Outcome(status="crash", stage=("generator", "prefill")[self.runs % 2], backend="direct")
        return replace(crash, exit=ExitStatus(1, "0xC0000005", "")) if self.runs % 3 else Outcome()

    monkeypatch.setattr(Job, "run", run)

    shrunk = await Shrinker(job).run(
        case(tiny, [Message("user", "Some words")], seed=5, top_p=0.5), tmp_path / "c.json"
    )

    assert shrunk.options_that_matter == {} and "wavers" in shrunk.notices[0]
