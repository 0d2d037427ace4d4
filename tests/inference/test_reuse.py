"""The KV cache is kept from one reply to the next, and no reply may show it."""

import asyncio
import dataclasses
import random

import pytest
from msgspec.structs import replace

from engine.inference.host import ModelHost
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.models.convert import convert
from tests.support import case, stop_and_keep_the_worker
from tests.support.models import write_scripted_checkpoint
from tests.support.reuse import ask_both_ways, chat_of

LONG = "The sea is wide. " * 10


@pytest.mark.parametrize("seed", range(3))
async def test_turns_that_are_added_edited_regenerated_or_cut_give_the_replies_of_a_fresh_run(service, quantised, seed):
    """This holds our sampler to the runtime's. tests/worker holds the cache itself to a fresh one's logits."""
    chance, texts = random.Random(seed), [LONG]
    fresh = ModelHost(service.library, service.devices)
    try:
        for turn in range(16):
            sampling = {"temperature": 1.2, "top_k": chance.choice([0, 5, 50]), "top_p": chance.choice([0.5, 0.9, 1])}
            options = {
                "seed": chance.randrange(2**31),
                "max_tokens": chance.randint(1, 60),
                **(sampling if turn % 4 else {}),
            }
            options |= {"stop": chance.choice([(), ("e",)]), "repetition_penalty": 1.3 if turn >= 10 else None}
            question = case(quantised, chat_of(*texts), **options)

            kept, afresh = await service.ask(question), await fresh.run(question, safety_checks=False)

            assert (kept.status, kept.text, kept.finish_reason) == ("ok", afresh.text, afresh.finish_reason), turn
            is_new_cache = turn in (0, 10)  # the penalty cannot change in a cache
            assert (kept.reused_tokens == 0 if is_new_cache else kept.reused_tokens > 100) and not afresh.reused_tokens
            added, edited = [*texts, kept.text, f"Turn {turn}"], [*texts[:-1], f"{texts[-1][:-3]} {turn}"]
            texts = chance.choice([added, added, edited, texts, texts[:-2] or texts])
    finally:
        await fresh.close()


@pytest.mark.parametrize("temperature", [0, 1])
async def test_a_reply_is_read_while_the_user_types(service, quantised, temperature):
    first = await service.ask(case(quantised, LONG, max_tokens=200, temperature=temperature, top_k=5))
    await asyncio.sleep(1)

    kept, afresh = await ask_both_ways(service, case(quantised, chat_of(LONG, first.text, "Go on")))

    assert kept.reused_tokens > first.prompt_tokens and kept.text == afresh.text


async def test_a_reply_that_ended_by_itself_or_was_stopped_leaves_a_usable_cache(service, quantised, tmp_path):
    stopped = await stop_and_keep_the_worker(service.host, case(quantised, LONG, max_tokens=None))
    kept, afresh = await ask_both_ways(service, case(quantised, chat_of(LONG, stopped.text, "Go on")))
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
