"""The KV cache is kept from one reply to the next, and no reply may show it."""

import asyncio
import dataclasses
import random

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from engine.events import ReplyGrew
from engine.inference.host import ModelHost
from engine.inference.plan import Choice, Planner
from engine.models.convert import convert
from engine.models.tiny import END_TOKEN, write_tiny_checkpoint
from tests.support import case, until
from tests.support.models import write_scripted_checkpoint
from tests.support.reuse import ask_both_ways, chat_of

LONG = "The sea is wide. " * 10


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Its arithmetic magnifies any difference in rounding. No two logits tie, and it seldom ends a reply."""
    folder, source = (tmp_path_factory.mktemp("reuse") / name for name in ("model", "source"))
    write_tiny_checkpoint(source, max_position_embeddings=131072)
    weights = load_file(source / "model.safetensors")
    head = weights["lm_head.weight"]
    head += np.random.default_rng(0).normal(0, 0.1, head.shape)  # near ties would be sorted by their last bit
    head[END_TOKEN] = 0
    save_file(weights, source / "model.safetensors")
    convert(source, folder, "cpu", "int8")
    return folder


async def test_turns_that_are_added_edited_regenerated_or_cut_give_the_replies_of_a_fresh_run(service, quantised):
    chance, texts, reusing = random.Random(7), [LONG], 0
    fresh = ModelHost(service.library, service.devices)
    try:
        for turn in range(40):
            sampling = {"temperature": 1.2, "top_k": chance.choice([0, 5, 50]), "top_p": chance.choice([0.5, 0.9, 1])}
            options = {"seed": turn, "max_tokens": chance.randint(1, 60), **chance.choice([{}, sampling])}
            options |= {"stop": chance.choice([(), ("e",)]), "repetition_penalty": 1.3 if turn >= 30 else None}
            question = case(quantised, chat_of(*texts), **options)

            kept, afresh = await service.ask(question), await fresh.run(question, safety_checks=False)

            assert (kept.status, kept.text, kept.finish_reason) == ("ok", afresh.text, afresh.finish_reason), turn
            reusing += kept.reused_tokens > 0
            added, edited = [*texts, kept.text, f"Turn {turn}"], [*texts[:-1], f"{texts[-1][:-3]} {turn}"]
            texts = chance.choice([added, added, edited, texts, texts[:-2] or texts])
    finally:
        await fresh.close()
    assert reusing == 38  # but for the first turn, and the one that changed the penalty


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_reply_is_read_while_the_user_types(service, quantised, temperature):
    first = await service.ask(case(quantised, LONG, max_tokens=200, temperature=temperature, top_k=5))
    await asyncio.sleep(1)

    kept, afresh = await ask_both_ways(service, case(quantised, chat_of(LONG, first.text, "Go on")))

    assert kept.reused_tokens > first.prompt_tokens and kept.text == afresh.text


async def test_a_reply_that_ended_by_itself_or_was_stopped_leaves_a_usable_cache(
    service, events, quantised, tmp_path, monkeypatch
):
    monkeypatch.setattr("engine.inference.worker_client.STOP_GRACE_S", 30)
    turn = asyncio.ensure_future(service.ask(case(quantised, LONG, max_tokens=None)))
    await until(lambda: events.of(ReplyGrew))
    service.runner.stop()
    kept, afresh = await ask_both_ways(service, case(quantised, chat_of(LONG, (await turn).text, "Go on")))
    assert kept.reused_tokens and kept.text == afresh.text

    write_scripted_checkpoint(tmp_path / "source", "Good day.")
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")
    await service.ask(case(tmp_path / "model", LONG))
    kept = await service.ask(case(tmp_path / "model", chat_of(LONG, "Good day.", "Another day, and a longer message")))
    assert kept.reused_tokens and (kept.text, kept.finish_reason) == ("Good day.", "end")


async def test_a_sampled_reply_can_fill_the_context(service, quantised):
    kept, afresh = await ask_both_ways(
        service, case(quantised, LONG, context=260, max_tokens=None, temperature=1, top_k=20)
    )

    assert (kept.finish_reason, kept.text) == ("context", afresh.text)


async def test_directml_is_never_asked_to_keep_its_cache(service, tiny):
    plan = await Planner(service.library, service.devices).plan_for(Choice(str(tiny), "cpu"), safety_checks=True)
    on_directml = dataclasses.replace(plan, device=replace(plan.device, provider="dml"))

    assert [(await each.prepare(case(tiny))).request.keep for each in (plan, on_directml)] == [True, False]
