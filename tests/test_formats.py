"""Data that any release has stored must open in every later one. The samples in tests/formats are never changed."""

import shutil

from engine.case import read_case
from engine.diagnostics.report import Report
from engine.files import read_json
from engine.service import Service
from tests.support import ROOT

FIRST = ROOT / "tests" / "formats" / "1"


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
    case, report = read_case(FIRST / "case.json"), read_json(FIRST / "report.json", Report)

    assert (case.adapter, case.options.seed, len(case.model.files)) == ("poet", 7, 5)
    assert (report.repeat, report.case.prompt_tokens) == ("succeeded", 24)
