"""The backend `direct` on WebGPU, and the check that lets `auto` use it."""

import json
import zipfile

import onnx
import pytest

from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.lab import spot_check
from engine.lab.spot_check import SpotCheck
from engine.models.convert import convert
from engine.models.loop import building
from engine.models.loop.queued import queued_graphs
from engine.models.tiny import write_tiny_checkpoint
from tests.support import case, dmlchat, dmlchat_json, on
from tests.support.models import edit_json
from tests.support.walk import MOVES, walk


@pytest.fixture
def folder(checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "model", "webgpu", "fp32")
    return tmp_path / "model"


async def checked(service, folder):
    check = SpotCheck(service.library, service.devices, Choice(str(folder), "gpu:0", backend="auto"))
    await check.run("genai", service.host.unload)
    return check, await service.ask(on("auto", case(folder, device="gpu:0", max_tokens=2)))


def test_a_random_walk_gives_the_cpus_logits_and_reads_no_token_twice(checkpoint):
    seen = walk(checkpoint, "gpu:0", 40)

    assert seen["logit_error"] < 0.1 and seen["token_error"] < 0.1 and seen["tokens"] > 100
    assert seen["most_read_again"] == 0 and set(seen["moves"]) == set(MOVES)


async def test_the_gpu_draws_the_tokens_that_the_host_would(service, tmp_path):
    """Log-probabilities need each row of logits on the host. In fp32, no two logits tie."""
    write_tiny_checkpoint(tmp_path / "source", extra_tokens=[f"w{number}" for number in range(2500)])
    convert(tmp_path / "source", folder := tmp_path / "model", "cpu", "fp32")
    for seed, options in enumerate([{"temperature": 1.5}, {"temperature": 0}, {"top_k": 3, "top_p": 0.8}]):
        on_the_gpu, on_the_host = [
            await service.ask(
                on("direct", case(folder, "Hi", "gpu:0", max_tokens=24, seed=seed, logprobs=n, **options))
            )
            for n in (None, 0)
        ]

        assert (on_the_gpu.error, on_the_gpu.output_tokens, on_the_gpu.text) == (None, 24, on_the_host.text)


async def test_four_bit_weights_that_are_packed_for_fewer_dispatches_give_the_same_reply(service, checkpoint, tmp_path):
    convert(checkpoint, folder := tmp_path / "model", "webgpu", "int4")
    asked = case(folder, "Hi", "gpu:0", max_tokens=12, temperature=0, logprobs=0)

    ours, theirs = [await service.ask(on(backend, asked)) for backend in ("direct", "genai")]

    plan = await Planner(service.library, service.devices).plan_for(Choice(str(folder), "gpu:0", backend="direct"))
    nodes = onnx.load_from_string(zipfile.ZipFile(plan.load.loop.graphs).read("model")).graph.node
    assert [node.input[1:3] for node in nodes if node.op_type == "GroupQueryAttention"] == [["", ""]] * 2
    assert (ours.error, ours.output_tokens, ours.text) == (None, 12, theirs.text)
    assert [each.logprob for each in ours.logprobs] == pytest.approx([e.logprob for e in theirs.logprobs], abs=0.02)


def test_the_first_message_is_not_held_up_and_the_check_after_it_runs_once(folder):
    first, second = (
        dmlchat("ask", "Hi", "--model", folder, "--device", "gpu:0", "--max-tokens", 2, "--json") for _ in range(2)
    )

    before, after = json.loads(first.stdout), json.loads(second.stdout)
    assert (before["backend"], before["device"]["provider"]) == ("genai", "webgpu")
    assert f"auto means {after['backend']} here" in first.stderr and "Checking" not in second.stderr
    assert "times as fast as" in after["backend_reason"] and after["text"] == before["text"]


@pytest.mark.parametrize("faster", ["direct", "genai"])
async def test_of_two_backends_that_are_right_the_faster_is_kept(service, folder, monkeypatch, faster):
    async def time_a_turn(_, plan):
        return 1 if plan.load.backend == faster else 2

    monkeypatch.setattr(spot_check, "_time_a_turn", time_a_turn)

    check, outcome = await checked(service, folder)

    assert outcome.backend == faster and "2.0 times as fast" in outcome.backend_reason
    assert not check.failure and not check.decides_backend()


def attending_wrongly(model, decoder, context):
    for node in model.graph.node:
        for attribute in (each for each in node.attribute if each.name == "scale"):
            attribute.f = -1
    return queued_graphs(model, decoder, context)


async def test_a_loop_that_computes_wrongly_is_never_used_and_can_be_reported(service, folder, monkeypatch, tmp_path):
    monkeypatch.setattr(building, "queued_graphs", attending_wrongly)

    check, outcome = await checked(service, folder)
    service.remember(check.failure)
    dmlchat_json("report", "--out", tmp_path / "report.zip")

    assert outcome.backend == "genai" and "computed wrong results" in outcome.backend_reason
    report = json.loads(zipfile.ZipFile(tmp_path / "report.zip").read("report.json"))
    assert "The result is wrong" in report["original"]["error"] and report["rerun"]["backend"] == "direct"


@pytest.mark.parametrize("change", [{"type": "tomorrow"}, {"novelty": 1}])
async def test_for_a_model_that_genai_cannot_run_auto_means_direct(service, folder, change):
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(change))

    first = await service.ask(on("auto", case(folder, device="gpu:0", max_tokens=2)))
    check = SpotCheck(service.library, service.devices, Choice(str(folder), "gpu:0", backend="auto"))
    await check.run("direct", service.host.unload)

    assert (first.status, first.backend) == ("ok", "direct") and "GenAI cannot run" in first.notices[0]
    assert (check.pairing.pick().name, check.pairing.comparison("direct").status) == ("direct", "ok")
