"""Data that any release has stored must open in every later one. The samples in tests/formats are never changed."""

import shutil

from engine.base.files import read_json
from engine.case import read_case
from engine.chats.documents.collections import Collections
from engine.chats.tools.servers import Servers
from engine.diagnostics.grid import grid_for
from engine.inference.verdicts import read_verdicts
from engine.lab.received import open_subject
from engine.models.traits import read_traits
from engine.runtimes.store import RuntimeEntry
from engine.service import Service
from tests.support import ROOT
from tests.support.chats import stored

FIRST = ROOT / "tests" / "formats" / "1"
SECOND, THIRD = FIRST.with_name("2"), FIRST.with_name("3")


def test_a_data_folder_of_format_1_opens_whole(home):
    shutil.copytree(FIRST, home)

    service = Service()

    settings, run = service.settings.values, service.run_to_report()
    assert service.problems() == []
    assert (settings.theme, settings.context, settings.device) == ("dark", 256, "pci:10de:2882:00000000:0")
    assert service.library.find(service.default_model()).entry.precision == "int8"
    assert service.adapters.open(settings.adapter).lora[1, "k_proj"].b.shape == (2, 64)
    assert (run.case.messages[0].content, run.outcome.output_tokens) == ("Hello", 8)


def test_a_case_and_a_report_of_format_1_open():
    case, report = read_case(FIRST / "case.json"), open_subject(FIRST / "report.json").report

    assert (case.adapter, case.options.seed, len(case.model.files)) == ("poet", 7, 5)
    assert (report.repeat, report.case.prompt_tokens) == ("succeeded", 24)


def test_the_labs_data_and_a_case_and_a_report_of_format_2_open(home):
    shutil.copytree(SECOND, home)

    case, report, run = (
        read_case(home / "case.json"),
        open_subject(home / "report.json").report,
        Service().run_to_report(),
    )

    assert (case.runtime, case.options.top_k, run.outcome.status, run.guarded) == ("0.13.1", 1_000_000, "crash", False)
    assert [cell.status for cell in report.matrix] == [cell.status for cell in grid_for(home, case)] == ["ok", "crash"]
    assert read_json(home / "runtimes" / "0.13.1" / "runtime.json", RuntimeEntry).packages["onnxruntime"] == "1.24.4"
    assert [verdict.status for verdict in read_verdicts().values()] == ["ok"]


def test_a_case_of_format_3_and_a_models_traits_open():
    case, traits = read_case(THIRD / "case.json"), read_traits(THIRD)

    asked, called, result = case.messages
    assert asked.images[0].data.startswith(b"\x89PNG") and called.tool_calls[0].id == result.tool_call_id
    assert (case.options.think, traits.sampling.temperature, traits.images.tile) == (False, 0.25, 512)


def test_a_history_of_format_3_opens_with_its_collections_and_tool_servers(home):
    shutil.copytree(FIRST.with_name("chats-3"), home)

    with stored() as history:
        (entry,), (trashed,) = history.entries(folder="Sea"), history.trashed()
        chat = history.load(entry.id)

    (turn,), servers = chat.turns, Servers(home)
    assert (trashed.title, turn.sources[0].label, turn.calls[0].result) == ("Old", "tides.pdf, page 2", "5")
    assert [Collections(home).find(name).folder for name in chat.settings.collections] == ["/papers"]
    assert [servers.find(name).always_allowed for name in chat.settings.tool_servers] == [("add",)]
    assert (servers.find("kit").command, servers.find("web").timeout_s) == (("kit", "--stdio"), 30)
