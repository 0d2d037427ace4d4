"""The real worker and runtime, and real faults."""

import asyncio
import shutil
import signal
import sys

import psutil
import pytest

from engine.base.errors import UsageError, UserError
from engine.case import Message
from engine.events import BackgroundFailure, Logged, ModelLoaded, ModelUnloaded, Progress, ReplyGrew
from engine.inference import supervisor, worker_client
from engine.inference.plan import Choice
from engine.models.convert import convert
from engine.providers.cpu import Cpu
from tests.support import case, is_gone, posix_only, stop_and_keep_the_worker, until
from tests.support.models import edit_json, make_too_new, write_scripted_checkpoint


def endless(model, **options):
    return case(model, **{"max_tokens": None, "context": 100_000, **options})


async def start_reply(service, events, model):
    """Return the running turn and its worker, once some text has arrived."""
    events.clear()
    turn = asyncio.ensure_future(service.ask(endless(model)))
    await until(lambda: any(event.text for event in events.of(ReplyGrew)))
    return turn, psutil.Process(events.of(ModelLoaded)[-1].pid)


async def test_a_reply_streams_with_its_figures_and_the_evidence(service, events, tiny):
    outcome = await service.ask(case(tiny, max_tokens=30))

    assert (outcome.status, outcome.stage, outcome.finish_reason) == ("ok", "decode", "max_tokens")
    assert outcome.text == "".join(event.text for event in events.of(ReplyGrew)) != ""
    assert outcome.output_tokens == 30
    assert outcome.prompt_tokens == 3 + len("user\nHello\nassistant\n")
    assert outcome.first_token_seconds > 0 and outcome.tokens_per_second > 0
    assert (outcome.device.provider, outcome.device.verified) == ("cpu", True)


async def test_characters_arrive_whole_although_tokens_cut_through_them(service, events, tmp_path):
    reply = "Hi 👩‍🚀🎉 你好世界 مرحبا, done."
    write_scripted_checkpoint(tmp_path / "source", reply)
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")

    outcome = await service.ask(case(tmp_path / "model", max_tokens=None))

    assert (outcome.text, outcome.finish_reason) == (reply, "end")
    assert "" in [event.text for event in events.of(ReplyGrew)]


async def test_one_worker_serves_many_turns_and_a_seed_repeats_a_sample(service, events, tiny):
    texts = [(await service.ask(case(tiny, temperature=1.5, seed=seed, max_tokens=30))).text for seed in (1, 2, 1)]

    assert texts[0] == texts[2] != texts[1]
    assert len(events.of(ModelLoaded)) == 1


async def test_the_context_is_ours_and_not_the_models_128k(service, tiny):
    assert (await service.ask(case(tiny))).context == 4096


async def test_a_full_context_cuts_the_reply_and_says_so(service, tiny):
    outcome = await service.ask(case(tiny, context=25, max_tokens=None))

    assert (outcome.prompt_tokens, outcome.output_tokens, outcome.finish_reason) == (24, 1, "context")


async def test_options_that_kill_the_runtime_never_reach_it(service, tiny):
    outcome = await service.ask(case(tiny, temperature=1, top_k=1_000_000, context=10**9, max_tokens=2))
    assert outcome.status == "ok"
    assert len(outcome.notices) == 2

    with pytest.raises(UserError, match=r"needs 24 tokens.*holds 24"):
        await service.ask(case(tiny, context=24))
    with pytest.raises(UsageError, match="temperature"):
        await service.ask(case(tiny, temperature=float("nan")))


async def test_harmful_defaults_in_the_models_own_config_are_not_inherited(service, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "genai_config.json", lambda c: c["search"].update(do_sample=True, top_k=10**6, num_beams=4))

    outcome = await service.ask(case(folder, seed=1))

    assert outcome.status == "ok" and outcome.output_tokens
    assert outcome.search["num_beams"] == 1 and outcome.search["top_k"] < 10**6


async def test_the_oldest_turns_leave_a_full_context(service, tiny):
    old = [Message("user", "x" * 80), Message("assistant", "y" * 80)]
    kept = [Message("system", "Be brief."), Message("user", "Hello")]

    outcome = await service.ask(case(tiny, [kept[0], *old, kept[1]], context=100))

    assert "2 oldest messages" in outcome.notices[0]
    assert outcome.text == (await service.ask(case(tiny, kept, context=100))).text


async def test_reading_a_long_prompt_shows_progress_and_gives_the_same_reply(service, events, tiny, monkeypatch):
    chunked = await service.ask(case(tiny, "long " * 80, max_tokens=20))
    done = [event.done for event in events.of(Progress) if event.task == "prefill"]
    monkeypatch.setattr(Cpu, "prefill_chunk_tokens", None)

    assert done == [0, 128, 256, 384, chunked.prompt_tokens]
    assert chunked.text == (await service.ask(case(tiny, "long " * 80, max_tokens=20))).text


async def test_stop_keeps_the_partial_reply_and_the_worker(service, tiny):
    outcome, pid = await stop_and_keep_the_worker(service.host, endless(tiny)), service.host.worker_pid

    assert (outcome.status, outcome.finish_reason) == ("ok", "stopped") and outcome.text
    assert (await service.ask(case(tiny))).output_tokens == 8 and service.host.worker_pid == pid


@posix_only
async def test_stop_ends_a_worker_that_does_not_answer_long_before_it_counts_as_hung(
    service, events, tiny, monkeypatch
):
    turn, process = await start_reply(service, events, tiny)
    monkeypatch.setenv("DMLCHAT_HANG_SECONDS", "2")

    process.suspend()
    service.runner.stop()
    outcome = await turn

    assert (outcome.status, outcome.finish_reason) == ("ok", "stopped") and outcome.text
    assert [line.text for line in outcome.log[-1:]] == ["The worker did not answer Stop in time, so it was ended"]
    assert not [line for line in outcome.log if line.severity == "error"]
    await until(lambda: is_gone(process.pid))


async def test_stop_ends_a_worker_that_is_deep_in_one_long_prefill(service, events, tiny, monkeypatch):
    monkeypatch.setattr(Cpu, "prefill_chunk_tokens", None)  # as on DirectML
    monkeypatch.setattr(worker_client, "STOP_GRACE_S", 0.01)
    turn = asyncio.ensure_future(service.ask(endless(tiny, prompt="x" * 12_000, context=13_000)))
    await until(lambda: events.of(ModelLoaded) and service.host._supervisor.worker.stage == "prefill")
    await asyncio.sleep(0.05)

    service.runner.stop()
    outcome = await turn

    assert (outcome.status, outcome.stage, outcome.finish_reason) == ("ok", "prefill", "stopped")
    await until(lambda: is_gone(events.of(ModelLoaded)[0].pid))
    assert (await service.ask(case(tiny))).status == "ok"


async def test_stop_during_the_load_leaves_no_worker(service, events, tiny):
    turn = asyncio.ensure_future(service.ask(case(tiny)))
    await events.wait_for(Logged)

    service.runner.stop()

    assert (await turn).finish_reason == "stopped"
    await until(service.host._supervisor.worker.exited.done)
    assert not events.of(ModelLoaded)


async def test_a_killed_worker_leaves_the_partial_reply_and_the_next_message_works(service, events, tiny):
    turn, process = await start_reply(service, events, tiny)

    process.kill()
    outcome = await turn

    assert (outcome.status, outcome.stage) == ("crash", "decode") and outcome.text
    assert outcome.exit.name == ("exit code 15" if sys.platform == "win32" else "SIGKILL")
    assert (await service.ask(case(tiny))).status == "ok"


@posix_only
async def test_a_native_crash_is_named_and_leaves_the_python_stack(service, events, tiny):
    turn, process = await start_reply(service, events, tiny)

    process.send_signal(signal.SIGSEGV)
    outcome = await turn

    assert "access violation" in outcome.exit.meaning
    assert any("_decode" in line.text and line.source == "python" for line in outcome.log)


@posix_only
async def test_a_hung_worker_is_ended(service, events, tiny, monkeypatch):
    turn, process = await start_reply(service, events, tiny)
    monkeypatch.setenv("DMLCHAT_HANG_SECONDS", "1")

    process.suspend()
    outcome = await turn

    assert (outcome.status, outcome.stage) == ("hang", "decode") and outcome.text
    await until(lambda: is_gone(process.pid))
    monkeypatch.delenv("DMLCHAT_HANG_SECONDS")
    assert (await service.ask(case(tiny))).status == "ok"


async def test_restarts_are_capped_but_a_message_always_gets_a_worker(service, events, tiny, monkeypatch):
    monkeypatch.setattr(supervisor, "RESTART_DELAY_S", 0)
    service.host.preload(Choice(str(tiny), "cpu", context=96, optimization="basic"))
    for count in range(1, supervisor.MAX_RESTARTS + 2):
        psutil.Process((await events.wait_for(ModelLoaded, count)).pid).kill()
        failure = (await events.wait_for(BackgroundFailure, count)).outcome
        assert (failure.status, failure.stage) == ("crash", "idle")

    assert "stays off" in failure.notices[0]
    reported = service.run_to_report().case.options
    assert (reported.context, reported.optimization) == (96, "basic")
    last = service.host._supervisor.worker
    await asyncio.sleep(0.2)
    assert service.host._supervisor.worker is last
    assert (await service.ask(case(tiny))).status == "ok"


async def test_a_model_that_the_runtime_refuses_fails_at_the_load_with_its_words(service, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    make_too_new(folder)

    outcome = await service.ask(case(folder))

    assert (outcome.status, outcome.stage) == ("error", "load")
    assert "IR version" in outcome.error and outcome.findings[0].id == "ir-opset-too-new"
    assert not outcome.device.verified


async def test_eject_ends_the_worker(service, events, tiny):
    await service.ask(case(tiny))

    await service.host.unload()

    assert is_gone(events.of(ModelLoaded)[0].pid)
    assert events.of(ModelUnloaded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_model_saved_by_notepad_in_a_folder_with_accents_gives_the_same_reply(
    service, tiny, tmp_path, encoding
):
    folder = shutil.copytree(tiny, tmp_path / "modèle 模型")
    for path in folder / "genai_config.json", folder / "tokenizer_config.json":
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))

    outcome = await service.ask(case(folder, max_tokens=20))

    assert (outcome.error, outcome.text) == (None, (await service.ask(case(tiny, max_tokens=20))).text)


async def test_a_model_built_for_directml_runs_on_the_cpu_when_that_is_chosen(service, checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "dml", "dml", "fp32")

    outcome = await service.ask(case(tmp_path / "dml"))

    assert (outcome.status, outcome.device.provider, outcome.output_tokens) == ("ok", "cpu", 8)


async def test_the_current_folder_cannot_shadow_the_runtime(service, tiny, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime_genai.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    assert (await service.ask(case(tiny))).status == "ok"
