"""Several callers share one host, and each has only its own reply."""

import asyncio
import itertools

import psutil
import pytest

from engine.base.errors import UserError
from engine.events import BackgroundFailure, Logged, ModelLoaded, ModelUnloaded, Progress, ProgressEnded, ReplyGrew
from engine.inference import TextDelta
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.inference.worker_client import WorkerClient
from engine.prompt.reply_parts import AnswerDelta
from engine.service import Service
from engine.worker import protocol
from tests.support import case, is_gone, until


def endless(model):
    return case(model, "Go on", max_tokens=None, context=100_000)


async def text_of(reply):
    return "".join([delta.text async for delta in reply if isinstance(delta, TextDelta)])


async def test_replies_run_in_order_and_each_streams_only_its_own_text(service, events, tiny):
    questions = [case(tiny, f"Question {number}", max_tokens=20 + number) for number in range(4)]
    alone = [(await service.ask(question)).text for question in questions]
    events.clear()

    replies = [service.host.submit(question) for question in questions]
    streamed = await asyncio.gather(*map(text_of, reversed(replies)))

    assert streamed[::-1] == [(await reply.outcome).text for reply in replies] == alone and len(set(alone)) == 4
    assert "".join(event.text for event in events.of(ReplyGrew)) == "".join(alone)
    assert service.host.replies == [] and not events.of(ModelLoaded)


async def test_a_reply_streams_its_progress_and_then_its_text(service, tiny):
    async with service.host.submit(case(tiny)) as reply:
        deltas = [delta async for delta in reply if not isinstance(delta, AnswerDelta)]

    kinds = [kind for kind, _ in itertools.groupby(getattr(delta, "task", type(delta)) for delta in deltas)]
    assert kinds == ["load", "prefill", ProgressEnded, TextDelta, ProgressEnded]


async def test_cancelling_a_waiting_reply_leaves_the_running_one_and_the_last_run_alone(service, tiny):
    running, waiting, last = (service.host.submit(each) for each in (endless(tiny), case(tiny), case(tiny, "Last")))
    await until(lambda: running.so_far().text)

    waiting.cancel()

    dropped, length = await waiting.outcome, len(running.so_far().text)
    assert (dropped.finish_reason, dropped.stage, dropped.text) == ("stopped", "start", "")
    assert service.run_to_report() is None
    await until(lambda: len(running.so_far().text) > length + 100)
    running.cancel()
    assert (await running.outcome).finish_reason == "stopped" and (await last.outcome).output_tokens == 8


async def test_the_released_stop_ends_the_running_reply_and_not_one_that_waits(service, events, tiny):
    running = asyncio.ensure_future(service.ask(endless(tiny)))
    await events.wait_for(ReplyGrew)
    waiting = asyncio.ensure_future(service.ask(case(tiny)))
    await asyncio.sleep(0.05)

    service.runner.stop()

    assert ((await waiting).finish_reason, (await waiting).output_tokens) == ("max_tokens", 8)
    assert (await running).finish_reason == "stopped"


async def test_a_reply_that_is_cancelled_at_once_or_refused_does_not_hold_up_the_next(service, tiny):
    cancelled, refused, good = (service.host.submit(each) for each in (case(tiny), case("missing"), case(tiny)))

    cancelled.cancel()

    assert (await cancelled.outcome).finish_reason == "stopped"
    assert await text_of(refused) == ""
    with pytest.raises(UserError, match="no model named"):
        await refused.outcome
    assert (await good.outcome).output_tokens == 8


async def test_after_one_caller_is_refused_a_crash_brings_back_the_model_that_was_loaded(service, events, tiny):
    await service.ask(case(tiny))
    with pytest.raises(UserError):
        await service.ask(case("missing"))

    psutil.Process(service.host.worker_pid).kill()

    assert (await events.wait_for(BackgroundFailure)).outcome.model == str(tiny)
    assert (await events.wait_for(ModelLoaded, 2)).model == str(tiny)


async def test_a_caller_that_leaves_cancels_its_reply_but_one_that_only_stops_waiting_does_not(service, tiny):
    async with service.host.submit(endless(tiny)) as reply:
        await until(lambda: reply.so_far().text)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reply.outcome, 0.05)
        assert service.host.replies == [reply]

    assert (await reply.outcome).finish_reason == "stopped"


@pytest.mark.parametrize("kind", [ReplyGrew, Progress, ModelLoaded, Logged])
async def test_after_a_listener_raises_the_next_caller_gets_its_own_reply(service, tiny, kind):
    wanted, to_raise = await service.ask(case(tiny, "Second", max_tokens=12)), [RuntimeError("in the listener")]

    def listener(event):
        if isinstance(event, kind) and to_raise:
            raise to_raise.pop()

    async with Service(listener) as faulty:
        with pytest.raises(RuntimeError, match="in the listener"):
            await faulty.ask(case(tiny, "First", max_tokens=300))
        second = await faulty.ask(case(tiny, "Second", max_tokens=12))

    assert (second.text, second.output_tokens) == (wanted.text, 12)


async def test_what_is_left_of_an_abandoned_request_never_answers_the_next(service, tiny, tmp_path):
    plan = await Planner(service.library, service.devices).plan_for(Choice(str(tiny), "cpu"))
    worker, tokens = WorkerClient(lambda _: None), []
    try:
        await worker.load(plan.load, plan.device, service.devices.devices)
        trace = protocol.Trace([5, 6], 300, {"max_length": 512}, str(tmp_path / "logits.npy"))
        abandoned = asyncio.ensure_future(worker.request(trace, protocol.Traced))
        await asyncio.sleep(0)  # it has been sent
        abandoned.cancel()

        finished = await worker.generate((await plan.prepare(case(tiny))).request, tokens.append)
    finally:
        worker.kill()

    assert {response.id for response in tokens} == {finished.id}
    assert sum(isinstance(response, protocol.Token) for response in tokens) == 8


async def test_the_outcome_in_an_event_stays_as_it_was_when_the_event_was_sent(service, events, tiny):
    await service.ask(case(tiny))

    assert [event.outcome.output_tokens for event in events.of(ReplyGrew)] == list(range(1, 9))


async def test_an_idle_model_is_unloaded_but_not_while_a_reply_runs_or_waits(service, events, tiny):
    service.host.unload_when_idle(0.01)
    first, second = service.host.submit(endless(tiny)), service.host.submit(case(tiny))
    await until(lambda: first.so_far().output_tokens > 300)
    first.cancel()
    await second.outcome

    await events.wait_for(ModelUnloaded)

    (loaded,) = events.of(ModelLoaded)
    await until(lambda: is_gone(loaded.pid))
    assert (await service.ask(case(tiny))).output_tokens == 8


async def test_unloading_stops_every_reply(service, tiny):
    replies = [service.host.submit(endless(tiny)) for _ in range(3)]
    await until(lambda: replies[0].so_far().text)

    await service.host.unload()

    assert [(await reply.outcome).finish_reason for reply in replies] == ["stopped"] * 3
    assert service.host.worker_pid is None
