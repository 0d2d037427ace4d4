"""The lab's loops on the app's own runtime, with failures that it really has."""

import asyncio
import json
import os
import subprocess
import sys
import zipfile

import pytest
from msgspec.structs import replace

from engine.base.errors import UsageError, UserError
from engine.case import ExitStatus, Message, Outcome, read_case
from engine.diagnostics.signature import verdict
from engine.lab import resets
from engine.lab.matrix import parse_variation, plan_cells, run_matrix
from engine.lab.received import as_it_ran
from engine.lab.shrink import Shrinker
from tests.support import case, dmlchat, dmlchat_json, until

FAILS = {"top_k": 1_000_000, "context": 1024}  # a refusal on today's runtime, and a crash on the one for Windows


def test_a_report_replays_elsewhere_on_the_model_with_its_hashes(tiny, tmp_path, monkeypatch):
    path, report = tmp_path / "case.json", tmp_path / "report.zip"
    asked = dmlchat_json(
        "ask", "My secret plan", "--model", tiny, "--top-k", 10**6, "--max-tokens", 2, "--save-case", path
    )
    dmlchat_json("matrix", path, "--vary", "top_k=5,1000000", status=1)
    dmlchat_json("report", "--case", path, "--out", report)
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "another"))

    missing = dmlchat_json("replay", report, status=1)
    dmlchat_json("models", "add", tiny, "--name", "renamed")
    replayed = dmlchat_json("replay", report, "--repeat", 2, status=1)

    assert asked["status"] == "ok" and "not in the library" in missing["error"]
    assert (replayed["verdict"], replayed["runs"], replayed["model"]) == ("reproduced", {"reproduced": 2}, "renamed")
    assert replayed["prompt_tokens"] == asked["prompt_tokens"] and replayed["notices"] == replayed["differences"] == []
    assert "| `cpu, top_k=5` | `cpu, top_k=1000000` |" in zipfile.ZipFile(report).read("summary.md").decode()


async def test_a_report_downloads_no_release_that_it_was_not_asked_for(service, tiny, home):
    run = service.run_to_report(replace(case(tiny), runtime="0.5.2"))

    report = await service.report(run, lambda _: None)

    assert report.rerun.status == "ok" and "0.5.2 is not installed" in report.rerun.notices[0]
    assert report.case.runtime == report.rerun.runtime != "0.5.2" and not (home / "runtimes").exists()


def test_a_missing_model_is_fetched_only_with_consent(hub, checkpoint, tmp_path):
    hub.publish("owner/tiny", checkpoint)
    model = {"name": "theirs", "source": "owner/tiny", "precision": "fp32", "files": {"model.onnx": "0" * 64}}
    document = {"device": "cpu", "model": model, "prompt_tokens": 9, "options": {"max_tokens": 2}}
    (path := tmp_path / "case.json").write_text(json.dumps(document), encoding="utf-16")

    refused = dmlchat("replay", path)
    assert refused.returncode == 1 and "--fetch" in refused.stderr and not hub.downloads
    replayed = dmlchat_json("replay", path, "--fetch")

    assert (replayed["verdict"], replayed["prompt_tokens"]) == ("succeeded", 9)
    assert "not the ones that this Case was saved with" in replayed["notices"][0]


def test_failures_are_told_apart_by_their_cause_and_not_their_wording():
    def error(text, stage="prefill"):
        return Outcome(status="error", stage=stage, error=text)

    def crash(name):
        return Outcome(status="crash", stage="decode", exit=ExitStatus(1, name, ""))

    windows = error(r"RuntimeError: D:\a\x.cpp(519)!00007FF8 tid(4a0) 80070057 The parameter is incorrect.")
    wine = error(r"OrtException: E:\b\x.cpp(533)!00006FFF tid(1c) 80070057 Invalid parameter.")
    assert verdict(windows, wine) == verdict(crash("SIGSEGV"), crash("SIGABRT")) == "reproduced"
    assert verdict(error("RuntimeError: Bad row 7 in /a/b"), error("Fail: Bad row 12 in ~/c")) == "reproduced"
    for other in error("tid(1) 887A0006 Hung"), error(wine.error, "load"), crash("SIGSEGV"):
        assert verdict(windows, other) == "different failure"
    assert verdict(error("Bad row"), error("No such node")) == "different failure"
    assert verdict(crash("SIGSEGV"), crash("SIGKILL")) == "different failure"
    assert verdict(windows, Outcome()) == "not reproduced"


async def test_ten_messages_shrink_to_one_and_the_script_fails_alone(job, tiny, tmp_path):
    messages = [Message(("assistant", "user")[i % 2], f'Message {i} says """ and \\') for i in range(10)]
    failing = case(tiny, messages, temperature=0.7, top_p=0.5, repetition_penalty=1.1, **FAILS)

    shrunk = await Shrinker(job).run(failing, out := tmp_path / "out" / "small.json")

    assert read_case(out).messages == [Message("user", "Hi")] and shrunk.options_that_matter == {"top_k": 1_000_000}
    assert "fails by itself, in the same way" in shrunk.notices[-1]
    alone = subprocess.run([sys.executable, "-I", shrunk.script], capture_output=True, input=b"")
    assert alone.returncode != 0 and "engine" not in shrunk.script.read_text()


async def test_an_option_and_the_words_that_matter_are_kept(job, tiny, tmp_path):
    failing = case(tiny, [Message("system", "Be brief."), Message("user", "word " * 12)], context=29)

    shrunk = await Shrinker(job).run(failing, tmp_path / "small.json")

    assert shrunk.options_that_matter == {"context": 29} and 29 <= shrunk.outcome.prompt_tokens <= 34
    with pytest.raises(UserError, match="does not fail here"):
        await Shrinker(job).run(case(tiny), tmp_path / "none.json")


async def test_the_matrix_really_varies_the_graph_optimisation(job, tiny):
    cells = plan_cells(
        job, base := case(tiny), [], [], dict([parse_variation("graph_optimization_level=none,ORT_ENABLE_ALL")])
    )
    await run_matrix(job, base, cells)
    counts = [
        (await job.run(replace(base, options=replace(base.options, optimization=level)), None, capture=True)).nodes
        for level in ("none", "all")
    ]

    assert [cell.status for cell in cells] == ["ok", "ok"] and cells[0].outcome.text == cells[1].outcome.text
    assert sum(counts[0].values()) > sum(counts[1].values()) > 0
    for bad in "colour=red", "top_k=many", "optimization=most", "top_p=7":
        with pytest.raises(UsageError):
            plan_cells(job, base, [], [], dict([parse_variation(bad)]))


async def test_a_chat_that_outgrew_its_context_replays_on_what_the_model_saw(service, job, tiny):
    turns = [Message(("user", "assistant")[i % 2], f"Message number {i}") for i in range(9)]
    seen = await service.ask(long := case(tiny, [Message("system", "Be brief."), *turns], context=128))

    again = await job.run(as_it_ran(long, seen), None)

    assert seen.left_out > 0 and (again.prompt_tokens, again.text) == (seen.prompt_tokens, seen.text)


async def test_a_cancelled_matrix_keeps_what_it_has_and_chat_goes_on(service, job, tiny):
    cells = plan_cells(job, base := case(tiny, context=100_000), [], [], {"max_tokens": ["2", "90000", "3"]})
    task = asyncio.create_task(run_matrix(job, base, cells))
    await until(lambda: cells[1].status == "running")

    assert (await service.ask(case(tiny))).status == "ok"
    task.cancel()
    await asyncio.wait([task])

    assert [cell.summary for cell in cells] == ["ok", "not run", "not run"]


async def test_runs_that_reset_the_gpu_are_spaced_and_capped(job, home, monkeypatch):
    cpu = job.devices.resolve("cpu")
    gpu, waits = replace(cpu, provider="dml", kind="discrete"), []
    job.count(cpu, Outcome(status="hang"))
    job.count(gpu, Outcome(status="error"))
    marker = home / "last-gpu-reset"
    assert not marker.exists()

    job.count(gpu, Outcome(status="error", device_lost=True))
    os.utime(marker, (0, marker.stat().st_mtime - resets.SPACING_S + 0.5))
    await resets.ResetLimiter(home, waits.append).admit()  # another job waits too
    for _ in range(resets.MOST_RESETS - 1):
        job.count(gpu, Outcome(status="hang"))

    assert "recover" in waits[0].label
    await job.admit(cpu)
    with pytest.raises(resets.TooManyResetsError):
        await job.admit(gpu)


async def test_a_stop_string_ends_the_reply_and_is_not_shown(service, tiny):
    whole = (await service.ask(case(tiny, max_tokens=12))).text
    stop = whole[5:8]

    cut = await service.ask(case(tiny, max_tokens=None, stop=(stop, whole[:2] + "\0")))

    assert (cut.text, cut.finish_reason) == (whole[: whole.index(stop)], "stop_string")
