"""Installing releases. The real ones are downloads, so those tests run where DMLCHAT_TEST_DOWNLOADS is set."""

import os
import sys
import zipfile

import pytest
from msgspec.structs import replace
from onnx import helper

from engine.base.errors import UsageError, UserError
from engine.base.files import write_json
from engine.case import Message
from engine.diagnostics.self_test import self_test_case
from engine.lab.bisect import Bisector
from engine.lab.shrink import Shrinker
from engine.models.convert import convert
from engine.runtimes import install as installing
from engine.runtimes.releases import PACKAGE_VARIANTS, package_variants, parse_release
from engine.runtimes.store import own_runtime
from tests.reference import cases
from tests.support import case, dmlchat_json
from tests.support.graphs import write_graph

real_releases = pytest.mark.skipif(
    not os.environ.get("DMLCHAT_TEST_DOWNLOADS") or sys.platform != "linux", reason="downloads Linux releases"
)
VARIANT = package_variants()[PACKAGE_VARIANTS[0]]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A folder of made-up wheels stands in for the index."""
    (index := tmp_path / "index").mkdir()
    (settings := tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{index}']\n", encoding="utf-8")
    monkeypatch.setenv("UV_CONFIG_FILE", str(settings))

    def add(package, version, tag="py3-none-any", requires=""):
        name = package.replace("-", "_")
        with zipfile.ZipFile(index / f"{name}-{version}-{tag}.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(
                f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n{requires}"
            )
            wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n")
            wheel.writestr(f"{info}/RECORD", "")

    add("numpy", "1.0")
    for version in "1.20.1", "1.99.0":
        add(VARIANT.onnxruntime, version)
    return add


def test_a_release_comes_with_its_own_onnxruntime_and_nothing_else(publish, tiny, home):
    publish(VARIANT.genai, "0.5.2", requires="Requires-Dist: stranger\n")
    publish("stranger", "1.0")

    added = dmlchat_json("runtimes", "use", "0.5.2")
    asked = dmlchat_json("ask", "Hi", "--model", tiny, "--device", "cpu", status=1)
    listed = dmlchat_json("runtimes", "list")["runtimes"]
    dmlchat_json("runtimes", "remove", "0.5.2")

    assert added["packages"] == {VARIANT.genai: "0.5.2", VARIANT.onnxruntime: "1.20.1", "numpy": "1.0"}
    assert [(row["version"], row["used_by_chat"]) for row in listed] == [(own_runtime().name, False), ("0.5.2", True)]
    # The made-up release is empty, and the app's own packages are out of the worker's reach.
    assert (asked["runtime"], asked["stage"]) == ("0.5.2", "import") and "No module named" in asked["error"]
    assert dmlchat_json("ask", "Hi", "--model", tiny, "--device", "cpu", "--max-tokens", 1)["status"] == "ok"
    assert list((home / "runtimes").iterdir()) == []


async def test_what_cannot_be_installed_says_why_and_leaves_nothing(service, publish, home, monkeypatch):
    publish(VARIANT.genai, "0.5.2", "cp38-cp38-any")
    monkeypatch.setattr(installing, "OLD_PYTHON", "3.8.0")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")

    with pytest.raises(installing.InstallError, match=r"0\.5\.9 cannot be installed here"):
        await service.add_runtime("0.5.9", print)
    with pytest.raises(installing.NeedsPythonError, match="--fetch-python"):
        await service.add_runtime("0.5.2", print)
    with pytest.raises(UsageError, match="too old"):
        await service.add_runtime("0.2.0", print)
    with pytest.raises(UserError, match="the app's own"):
        await service.remove_runtime(own_runtime().name)
    assert not list((home / "runtimes").glob("*/*"))


def test_releases_newer_than_the_table_are_found_in_the_index(service, publish):
    for version in "5.0.0", "5.1.0", "5.2.0", "6.0.0":
        publish(VARIANT.genai, version)

    span = installing.releases_between(service.runtimes, parse_release("5.2.0"), parse_release("0.14.1"), print)

    assert [str(release) for release in (*span[:3], span[-1])] == ["5.2.0", "5.1.0", "5.0.0", "0.14.1"]


@real_releases
async def test_one_worker_drives_each_generation_of_the_api(service, job, tiny, tmp_path):
    outcomes = [
        await job.run(replace(self_test_case("cpu"), runtime=name), None) for name in ("own", "0.3.0", "0.5.2", "0.6.0")
    ]
    cases.write_adapter(tmp_path / "adapter", next(iter(cases.ADAPTERS)))
    adapted = case(tiny, adapter=str(tmp_path / "adapter"))
    texts = [(await service.ask(replace(adapted, runtime=name))).text for name in ("own", "0.5.2")]

    assert {(outcome.status, outcome.text) for outcome in outcomes} == {("ok", outcomes[0].text)}
    assert texts[0] == texts[1] != (await service.ask(case(tiny))).text


@real_releases
async def test_the_top_k_crash_is_bisected_and_shrunk(job, tiny, tmp_path):
    messages = [Message(("assistant", "user")[i % 2], f"Message {i}") for i in range(10)]
    crashing = replace(case(tiny, messages, top_k=1_000_000, temperature=0.8), runtime="0.13.1")

    shrunk = await Shrinker(job).run(crashing, tmp_path / "small.json")
    job.installed.clear()
    found = await Bisector(job, shrunk.case).run("0.13.1", "0.18.0")

    assert shrunk.options_that_matter == {"top_k": 1_000_000} and shrunk.notices[-1].endswith("same way: SIGSEGV")
    assert (found.last_same, found.first_changed, found.skipped) == ("0.14.1", "0.15.0", [])
    assert [(each.status, each.first) for each in found.ranges] == [("crash", "0.13.1"), ("error", "0.15.0")]
    assert found.changes[0].blame == "onnxruntime-genai" and "held at" in found.changes[0].evidence
    assert [runtime.name for runtime in job.runtimes.installed()] == ["0.13.1", "0.14.1", "0.15.0"]


@real_releases
def test_releases_that_cannot_load_the_model_are_skipped(checkpoint, tmp_path):
    dmlchat_json("models", "add", checkpoint, "--name", "eight-bit", "--precision", "int8")
    write_json(path := tmp_path / "case.json", case("eight-bit", max_tokens=1, temperature=0.5))

    found = dmlchat_json("bisect", path, "--from", "0.7.1", "--to", "0.8.1")

    assert (found["skipped"], found["last_same"], found["first_changed"]) == (["0.7.1"], "0.8.1", None)
    assert "cannot load the model" in found["skip_reasons"]["0.7.1"]


def test_a_script_is_bisected_by_its_exit_status_and_ends_in_an_issue(publish, tmp_path):
    for minor in range(8):
        publish("some-lib", f"1.{minor}")
    (script := tmp_path / "check.py").write_text(
        "import importlib.metadata, sys\n"
        "minor = int(importlib.metadata.version('some-lib')[2:])\n"
        "sys.exit(125 if minor == 3 else minor >= 5)\n"
    )

    found = dmlchat_json("bisect", "--script", script, "--package", "Some_Lib", "--from", "1.0", "--to", "1.7")
    issue = dmlchat_json("report", "--out", tmp_path / "r.zip")["issue"]

    assert (found["last_same"], found["first_changed"], found["skipped"]) == ("1.4", "1.5", ["1.3"])
    assert [each["result"] for each in found["ranges"]] == ["ok", "exit code 1"] and found["runs"] < 8
    assert "First bad release: `some-lib 1.5`" in issue and script.read_text() in issue
    for wrong in ["--package", "--index-url=x"], ["--package", "some-lib", tmp_path / "case.json"], []:
        dmlchat_json("bisect", "--script", script, "--from", "1.0", "--to", "1.7", *wrong, status=2)


@real_releases
def test_a_bare_graph_is_bisected_and_probed_on_releases_of_onnx_runtime(tiny, tmp_path):
    path = write_graph(tmp_path / "m.onnx", [helper.make_node("Abs", "x", "y")], {"x": [2]}, opset=22)

    found = dmlchat_json("bisect", path, "--device", "cpu", "--from", "1.20.1", "--to", "1.21.1")
    probed = dmlchat_json("probe", path, "--device", "cpu", "--runtime", "1.20.1", "--out", tmp_path, status=1)

    assert (found["skipped"], found["ranges"][0]["tested"]) == (["ort-1.20.1"], ["ort-1.21.0", "ort-1.21.1"])
    assert (probed["runtime"], probed["findings"][0]["id"]) == ("ort-1.20.1", "ir-opset-too-new")
    assert "cannot chat" in dmlchat_json("runtimes", "use", "ort-1.20.1", status=1)["error"]


@real_releases
async def test_an_old_release_takes_an_adapter_on_fp16_and_our_own_setting_is_not_blamed_on_the_model(
    job, checkpoint, tmp_path
):
    convert(checkpoint, tmp_path / "half", "dml", "fp32")
    cases.write_adapter(tmp_path / "adapter", "q-and-v")
    adapted = replace(case(tmp_path / "half", adapter=str(tmp_path / "adapter"), context=64), runtime="0.5.2")

    ran = await job.run(adapted, None)
    refused = await job.run(replace(adapted, options=replace(adapted.options, optimization="none")), None)

    assert ran.status == "ok", ran.error
    assert [finding.id for finding in refused.findings] == ["setting-refused"], refused.error
