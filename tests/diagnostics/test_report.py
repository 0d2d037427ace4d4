import asyncio
import html.parser
import json
import shutil
import socket
import zipfile

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from msgspec.structs import replace

from engine.case import DeviceInUse, LogLine, Outcome
from engine.diagnostics import report_files
from engine.diagnostics.issue import issue_text
from engine.diagnostics.last_run import LastRun, Run
from engine.diagnostics.records import Row
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.report import risk_of_repeating
from engine.events import ModelLoaded, ReplyGrew
from tests.support import case, dmlchat, dmlchat_json, is_gone, until
from tests.support.models import make_too_new


def unzip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def make_report(tmp_path, *arguments):
    return unzip(dmlchat_json("report", "--out", tmp_path / "report.zip", *arguments)["path"])


@pytest.fixture
def damaged(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "damaged")
    make_too_new(folder)
    return folder


def test_with_no_run_yet_the_self_test_runs_with_verbose_logs(tmp_path):
    files = make_report(tmp_path)

    report = json.loads(files["report.json"])
    assert files.keys() == {"summary.md", "report.html", "report.json", "case.json", "logs/rerun.log"}
    assert (report["version"], report["repeat"], report["case"]["model"]["name"]) == (3, "succeeded", "self-test")
    assert sum(report["rerun"]["nodes"].values()) > 0 and " verbose onnxruntime" in files["logs/rerun.log"]
    assert {"System", "Packages", "GPUs", "Loaded in the worker", "Model"} == {r["section"] for r in report["versions"]}
    assert report["genai_config"]["model"]["type"] == "llama"


def test_a_failure_is_explained_repeated_and_kept_with_both_logs(damaged, tmp_path):
    asked = dmlchat_json("ask", "Hello", "--model", damaged, "--device", "cpu", status=1)

    files = make_report(tmp_path)

    report = json.loads(files["report.json"])
    assert asked["findings"][0]["id"] == report["findings"][0]["id"] == "ir-opset-too-new"
    assert report["repeat"] == "reproduced" and "came back" in files["summary.md"]
    assert "IR version" in files["logs/original.log"] and "IR version" in files["logs/rerun.log"]


async def test_what_the_check_stopped_is_run_for_the_report_and_a_broken_section_spares_the_rest(service, damaged):
    (damaged / "model.onnx").write_bytes(b"\xff" * 100)
    assert (await service.ask(case(damaged))).blocked

    report = await service.report(service.run_to_report(), lambda _: None)

    assert report.repeat == "failed" and "Protobuf parsing failed" in report.rerun.error
    assert report.versions[-1].name == "Could not be read" and report.versions[0].name == "DML Chat"


def test_nothing_private_is_in_a_default_report(tiny, tmp_path, monkeypatch):
    user_home = tmp_path / "Ünal Markeruser"
    model = shutil.copytree(tiny, user_home / "models" / f"of-{socket.gethostname()}-hf_MARKERTOKEN")
    for name, value in {
        "HOME": user_home,
        "USERPROFILE": user_home,
        "USER": "markeruser",
        "HF_TOKEN": "hf_MARKERTOKEN",
    }.items():
        monkeypatch.setenv(name, str(value))
    options = "--model", model, "--device", "cpu", "--max-tokens", 30, "--system", "MARKERSYSTEM"
    reply = dmlchat_json("ask", "Say MARKERPROMPT", *options)["text"]

    private, full = make_report(tmp_path), make_report(tmp_path, "--include-prompts")

    for name, text in private.items():
        assert "marker" not in text.lower() and f"of-{socket.gethostname()}" not in text, name
    documents = [json.loads(files["report.json"]) for files in (private, full)]
    assert [document["rerun"]["text"] for document in documents] == ["", reply]
    assert "MARKERPROMPT" in full["case.json"] and not any(
        "MARKERTOKEN" in t or "Markeruser" in t for t in full.values()
    )


def test_the_case_of_a_private_report_runs_on_filler_of_the_same_length(tiny, tmp_path):
    asked = dmlchat_json("ask", "A secret question", "--model", tiny, "--device", "cpu", "--max-tokens", 2)
    saved = json.loads(make_report(tmp_path)["case.json"])
    saved["model"]["name"] = str(tiny)
    (tmp_path / "case.json").write_text(json.dumps(saved), encoding="utf-16")

    report = json.loads(make_report(tmp_path, "--case", tmp_path / "case.json")["report.json"])

    assert saved["messages"] == [] and report["rerun"]["prompt_tokens"] == asked["prompt_tokens"]


def test_a_case_file_runs_as_written_without_chats_guards(tiny, tmp_path):
    options = "--temperature", 1, "--top-k", 10**6, "--max-tokens", 2, "--save-case", tmp_path / "case.json"
    dmlchat_json("ask", "Hello", "--model", tiny, "--device", "cpu", *options)

    report = json.loads(make_report(tmp_path, "--case", tmp_path / "case.json")["report.json"])

    assert (report["original"]["status"], report["repeat"]) == ("ok", "failed")
    assert report["findings"][0]["id"] == "top-k-above-vocabulary"


@pytest.mark.parametrize(
    ("content", "words"),
    [('{"version": 99}', "newer DML Chat"), ('{"model": {"name": "x"}, "optoins": {}}', "optoins")],
)
def test_a_bad_case_file_is_refused_with_its_cause(tmp_path, content, words):
    (tmp_path / "case.json").write_text(content)

    assert words in dmlchat_json("report", "--case", tmp_path / "case.json", status=1)["error"]


def test_the_last_outcome_goes_only_with_a_case_of_the_same_model(home):
    last, ran = LastRun(home), case("one", seed=0)
    last.save(Run(case=ran, outcome=Outcome(status="crash")))

    assert last.to_report(ran).outcome and not last.to_report(case("another", seed=0)).outcome


async def test_the_issue_takes_no_add_on_for_onnx_runtime(service, damaged):
    report = await service.report(Run(case=case(damaged)), lambda _: None)
    listed = {"onnxruntime-extensions": "0.14.0", "onnxruntime-gpu": "1.22.0"}
    rows = [Row("Packages", name, version, "unknown") for name, version in listed.items()]
    report = replace(report, versions=rows, rerun=replace(report.rerun, backend="direct"))

    assert "Commit ID\n\n`1.22.0`" in issue_text(report, [])


def test_a_run_that_hung_the_gpu_is_repeated_only_when_asked(home, tiny, tmp_path):
    hang = Outcome(status="hang", stage="decode", device=DeviceInUse("gpu:0", "GPU", "dml", ""))
    LastRun(home).save(Run(case=case(tiny), outcome=hang))

    cautious = dmlchat("report", "--out", tmp_path / "a.zip")

    assert "--rerun" in cautious.stderr and "logs/rerun.log" not in unzip(tmp_path / "a.zip")
    assert json.loads(make_report(tmp_path, "--rerun")["report.json"])["repeat"] == "not reproduced"


async def test_a_model_that_will_not_fit_is_a_risk_to_repeat_too(service, tiny, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 1)

    await service.ask(case(tiny))

    assert "does not fit" in risk_of_repeating(service.run_to_report())


async def test_a_kill_does_not_come_back_and_its_repeat_is_bounded(service, events, tiny):
    turn = asyncio.ensure_future(service.ask(case(tiny, max_tokens=None, context=100_000)))
    await events.wait_for(ReplyGrew)
    psutil.Process(events.of(ModelLoaded)[0].pid).kill()
    killed = await turn

    report = await service.report(service.run_to_report(), lambda _: None)

    assert (report.repeat, report.findings[0].id) == ("not reproduced", "worker-killed")
    assert report.rerun.output_tokens == killed.output_tokens + 32


async def test_cancelling_a_report_leaves_no_worker(service, tiny):
    steps = []
    run = Run(case=case(tiny, max_tokens=None, context=100_000))
    task = asyncio.ensure_future(service.report(run, lambda progress: steps.append(progress.label)))
    await until(lambda: "Writing the reply" in steps)
    workers = [p.pid for p in psutil.Process().children(recursive=True) if "boot.py" in str(p.cmdline())]

    task.cancel()
    await asyncio.wait([task])

    assert workers and task.cancelled()
    await until(lambda: all(map(is_gone, workers)))


async def test_logs_stay_text_in_the_html_and_the_markdown(service, damaged):
    hostile = "```\n<script>alert(1)</script> | ![x](http://example.com/x.png) `` </pre><img src=x>"
    report = await service.report(Run(case=case(damaged)), lambda _: None)
    outcome = replace(report.rerun, error=hostile, log=[LogLine(0, "debugger", "error", hostile)])
    report = replace(report, rerun=outcome, versions=[replace(report.versions[0], value=hostile, reason=hostile)])

    files = report_files.render_report(report, include_prompts=False)

    for page in files["report.html"].decode(), MarkdownIt().enable("table").render(files["summary.md"].decode()):
        tags, parser = [], html.parser.HTMLParser()
        parser.handle_starttag = lambda tag, _, tags=tags: tags.append(tag)
        parser.feed(page)
        assert "&lt;script&gt;" in page and "table" in tags and not {"script", "img", "a"} & set(tags)


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (r"C:\Users\Jane Doe\AppData\x.dll", r"~\AppData\x.dll"),
        (r"open C:\\USERS\\JANEDO~1\\x", r"open ~\\x"),
        ("/home/other/m and /Users/mac/m", "~/m and ~/m"),
        ("by bo, for bold text", "by [user], for bold text"),
        ("https://me:pw@proxy/ hf_abcdefghijklmnopqrstu", "https://[credentials]@proxy/ [token]"),
        ("out of data bounds, idx=50321 must", "out of data bounds, idx=[token id] must"),
    ],
)
def test_redaction(monkeypatch, text, redacted):
    monkeypatch.setenv("USERNAME", "Bo")

    assert Redactor().text(text) == redacted


@given(before=st.text(), after=st.text(), secret=st.sampled_from(["sesame-open", "Longusername", "a private sentence"]))
def test_a_secret_is_removed_whatever_surrounds_it(monkeypatch, before, after, secret):
    monkeypatch.setenv("HF_TOKEN", "sesame-open")
    monkeypatch.setenv("USERNAME", "longusername")
    text = before + secret + after

    assert secret not in str(Redactor(["a private sentence"]).document({f"/{text}": [text], "role": "user"}))


@pytest.mark.parametrize("name", ["max", "model", "Device"])
def test_a_user_whose_name_is_one_of_the_runtimes_words_is_hidden_and_the_words_stay(monkeypatch, name):
    monkeypatch.setenv("USER", name)
    message = "max_length (9) exceeds max length in model.onnx on this device, see Device_id"

    assert Redactor().text(message) == message
    assert name not in Redactor().text(f"D:\\{name}\\a, /mnt/{name}_files/b, /tmp/{name}, {name}@pc, user {name}")
