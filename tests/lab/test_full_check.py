import dataclasses
import math
from pathlib import Path

from engine.case import Candidate, Outcome, TokenLogprobs
from engine.inference.supervisor import Supervisor
from engine.lab import run_full_check
from engine.lab.full_check import backend_checks
from engine.lab.full_check.specimens import departure
from engine.providers import DeviceList
from tests.support import dmlchat


def rows(checked, status):
    return {(each.section.split()[-1], each.name) for each in checked.checks if each.status == status}


def test_it_passes_on_the_cpu_and_leaves_the_users_data_alone(home):
    printed = dmlchat("doctor", "--full").stdout

    assert " 0 failed " in printed and printed.count("without a reload") == 2
    assert "never resets a GPU" in printed and "38 million" in printed
    assert not list(home.glob("last-run*")) and not list(home.glob("models/[!.]*"))


async def test_an_adapter_that_is_never_switched_and_a_cache_that_is_lost_fail_their_rows(monkeypatch):
    async def stuck(self, request, activate=Supervisor.activate):
        if self._placement.request.backend == "genai" or not self._adapter_file:
            await activate(self, request)

    monkeypatch.setattr(Supervisor, "activate", stuck)
    generate = Supervisor.generate

    async def forgetful(self, request, on_response):
        reuse = request.reuse and self._placement.request.backend == "direct"
        return await generate(self, dataclasses.replace(request, reuse=reuse), on_response)

    monkeypatch.setattr(Supervisor, "generate", forgetful)
    monkeypatch.setattr("engine.lab.full_check.runner._QUICK", math.inf)

    checked = await run_full_check(DeviceList(), lambda _: None)

    assert rows(checked, "failed") == {("(Direct)", "LoRA switching"), ("(GenAI)", "The cache between turns")}


async def test_an_error_fails_its_row_without_naming_the_user(monkeypatch):
    async def refuse(*_):
        raise PermissionError(13, "Permission denied", str(Path.home() / "secret"))

    monkeypatch.setattr(backend_checks.References, "make", refuse)

    checked = await run_full_check(DeviceList(), lambda _: None)

    assert rows(checked, "failed") == {("computer", "The CPU's replies, for reference")}
    assert "~/secret" in checked.as_markdown() and "There is no reference" in checked.as_markdown()


async def test_what_there_is_no_time_for_is_not_tried():
    checked = await run_full_check(DeviceList(), lambda _: None, limit_s=0)

    assert {each.status for each in checked.checks} == {"not tried"} and "The time was up" in checked.as_markdown()


def test_a_near_tie_may_go_either_way_but_a_wrong_number_may_not():
    def reply(*places):
        tops = ([Candidate("", *each) for each in sorted(place.items(), key=lambda item: -item[1])] for place in places)
        return Outcome(logprobs=[TokenLogprobs("", top[0].id, top[0].logprob, top) for top in tops])

    expected = reply({1: -1.0, 2: -1.01}, {3: -0.1, 4: -3.0})

    assert departure(reply({1: -1.01, 2: -1.0}, {7: -0.5, 8: -1.0}), expected) < backend_checks.TOLERANCE
    assert departure(reply({1: -1.0, 2: -1.01}, {3: -0.1, 4: -2.0}), expected) == 1
    for wrong in reply({5: -1.0, 2: -1.01}), reply({1: math.nan}), reply():
        assert departure(wrong, expected) == math.inf
