"""The server as a whole: its limits, its privacy, crashes, the queue, and the command."""

import asyncio
import json
import shutil
import signal
import socket

import anthropic
import ollama
import openai
import psutil
import pytest

from engine.base import UsageError
from tests.support import case, dmlchat, is_gone, on, posix_only, serve_command, until
from tests.support.models import edit_json, make_too_new
from tests.support.server import DIALECTS, Clients, Talk, said, serving
from ui.server import gateway, limits
from ui.server.access import Access


def files_with(home, text):
    return [path.name for path in home.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


async def test_a_crash_is_an_error_with_its_cause_and_can_be_reported_without_the_prompt(library, service, home):
    async with serving(service, backend="direct") as clients:
        for dialect, streams in ("chat", False), ("chat", True), ("anthropic", True), ("ollama", True):
            asking = asyncio.create_task(
                Talk(clients, dialect, "tiny", streams).say("My secret plan", max_tokens=10**5)
            )
            await until(lambda: service.host.replies and service.host.replies[0].so_far().text)
            psutil.Process(service.host.worker_pid).kill()

            with pytest.raises(
                (openai.APIError, anthropic.APIError, ollama.ResponseError), match="crashed while writing"
            ):
                await asking
        assert (await Talk(clients, "chat", "tiny").say("My secret plan", max_tokens=3)).output_tokens == 3

    *failed, done = clients.log
    assert [(entry.state, entry.status) for entry in failed] == [("failed", 500)] * 4 and done.run is None
    assert failed[0].run.case.messages[0].content == "My secret plan" and "ended from outside" in failed[0].remarks[0]
    saved = json.loads((home / "last-run.json").read_bytes())
    assert (saved["outcome"]["status"], saved["outcome"]["text"]) == ("crash", "")
    assert saved["case"]["prompt_tokens"] == done.prompt_tokens and files_with(home, "secret plan") == []


async def test_a_model_that_cannot_load_ends_a_stream_of_responses_as_failed(library, service, tiny, tmp_path):
    make_too_new(shutil.copytree(tiny, tmp_path / "broken").resolve())
    async with serving(service, model=str(tmp_path / "broken"), backend="direct") as clients:
        events = [event async for event in await clients.openai.responses.create(input="Hi", stream=True)]

    assert [event.type for event in events[-2:]] == ["error", "response.failed"]
    assert "IR version" in events[-1].response.error.message


async def test_prompts_are_saved_if_the_user_asks(library, service, home):
    async with serving(service, keeps_prompts=True) as clients:
        await Talk(clients, "chat", "tiny").say("My open plan", max_tokens=1)

    assert files_with(home, "open plan") == ["last-run.json"]


async def test_a_request_names_no_path_starts_no_download_and_fetches_no_address(clients, hub, tiny, checkpoint):
    hub.publish("owner/model", checkpoint)
    picture, local = f"{hub.url}/cat.png", str(tiny / "tokenizer.json")

    for name in str(tiny), f"tiny+{tiny}", "owner/model", "..", ".", "../models/tiny":
        for route in "/v1/chat/completions", "/api/show", "/api/chat":
            assert (await clients.post(route, model=name, messages=said("Hi"))).status_code == 404
    for route, body in (
        ("/v1/chat/completions", {"messages": said([{"type": "image_url", "image_url": {"url": picture}}])}),
        ("/v1/chat/completions", {"messages": said([{"type": "image_url", "image_url": f"file://{local}"}])}),
        ("/v1/responses", {"input": said([{"type": "input_image", "image_url": picture}])}),
        ("/v1/messages", {"messages": said([{"type": "image", "source": {"type": "url", "url": picture}}])}),
        ("/api/generate", {"prompt": "Hi", "images": [local]}),
        ("/api/generate", {"prompt": "Hi", "format": {"$ref": picture}}),
    ):
        assert (await clients.post(route, model="tiny", max_tokens=1, **body)).status_code == 400

    assert hub.tokens == []  # which gains an entry for each request


async def test_another_address_needs_a_key_and_every_route_then_asks_for_it(library, service):
    for wrong in (
        {"host": "0.0.0.0"},
        {"host": ""},
        {"host": "::", "api_key": ""},
        {"origins": ("*",)},
        {"api_key": "é"},
    ):
        with pytest.raises(UsageError):
            Access(**wrong)

    async with serving(service, Access(port=0, api_key="sesame")) as clients, Clients(clients.url, "wrong") as stranger:
        for dialect in DIALECTS:
            with pytest.raises(Exception, match="key is missing or wrong") as raised:
                await Talk(stranger, dialect, "tiny").say("Hi")
            assert raised.value.status_code == 401
        assert (await clients.http.get("/api/tags")).status_code == 401
        assert (await clients.openai.models.list()).data and (await clients.anthropic.models.list()).data


async def test_a_body_past_the_limit_is_a_413_with_or_without_its_length(clients):
    async def in_chunks():
        for _ in range(33):
            yield bytes(2**20)

    for content in bytes(limits.BODY_LIMIT_BYTES + 1), in_chunks():
        response = await clients.http.post("/v1/messages", content=content)

        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


async def test_a_full_queue_is_a_429_and_chat_waits_for_one_request_only(clients, service, monkeypatch):
    monkeypatch.setattr(gateway, "QUEUE_LIMIT", 3)
    asking = []
    for count in 1, 2, 3:
        asking.append(asyncio.create_task(clients.post(model="tiny", messages=said("Go on"))))
        await until(lambda count=count: len(clients.log) == count)
    await until(lambda: service.host.replies[0].so_far().text)

    refused = await clients.post(model="tiny", messages=said("Hi"))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")

    chat = service.host.submit(on("auto", case("tiny")))
    asking[0].cancel()  # which disconnects
    assert (await chat.outcome).output_tokens == 8 and clients.log[0].state == "cancelled"

    await clients.server.stop()
    assert [(await each).status_code for each in asking[1:]] == [503, 503]


async def test_clients_at_once_each_get_their_own_text(clients):
    def ask(number):
        return Talk(clients, DIALECTS[number % 4], "tiny", number % 3 == 0).say(f"Number {number}", max_tokens=10)

    together = await asyncio.gather(*map(ask, range(12)))

    assert [heard.text for heard in together] == [(await ask(number)).text for number in range(12)]
    assert len({heard.text for heard in together}) > 6


@pytest.mark.parametrize("family", [None, "lfm2"])
async def test_conversations_that_take_turns_keep_their_caches(clients, service, family_files, family):
    if family:  # whose recurrent states have to come back too
        source = shutil.copytree(family_files / family, service.home / "source")
        edit_json(source / "config.json", lambda config: config.update(max_position_embeddings=2048))
        await service.add(source, "cpu", lambda _: None, name=family, precision="fp32")
    prefixes = ["The sea is wide. " * 30, "A hill is high. " * 30]

    def ask(prefix, ending):
        return Talk(clients, "chat", family or "tiny").say(prefix + ending, max_tokens=12)

    heard = [await ask(prefix, ending) for ending in "ab" for prefix in prefixes]
    await service.host.unload()
    afresh = await ask(prefixes[0], "b")

    assert heard[1].cached_tokens < 20 and all(each.prompt_tokens - each.cached_tokens < 40 for each in heard[2:])
    assert (afresh.cached_tokens, afresh.text) == (0, heard[2].text)


@posix_only
async def test_the_command_prints_its_address_unloads_when_idle_and_ends_cleanly(library):
    with serve_command("--model", "greeter", "--device", "cpu", "--idle-minutes", 0.005, "--verbose") as process:
        async with Clients(process.url) as clients:
            assert process.url.startswith("http://127.0.0.1:")
            assert (await clients.post(messages=said("My secret"))).json()["model"] == "greeter"
            await until(lambda: all(is_gone(child.pid) for child in psutil.Process(process.pid).children()))
            async with clients.streaming(model="tiny", messages=said("Go on")) as lines:
                await anext(line async for line in lines if '"content":"' in line and '"role"' not in line)
                (worker,) = psutil.Process(process.pid).children()
                process.send_signal(signal.SIGTERM)
                assert "switched off" in [line async for line in lines if line][-1]

        assert await asyncio.to_thread(process.wait, 30) == 0 and is_gone(worker.pid)
        printed = process.stderr.read().decode()
        assert (
            "/v1/chat/completions · done · greeter" in printed
            and "secret" not in printed
            and "Traceback" not in printed
        )


def test_the_command_says_why_it_cannot_listen():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        in_use = dmlchat("serve", "--port", taken.getsockname()[1], "--json")
    unguarded = dmlchat("serve", "--host", "0.0.0.0")

    assert in_use.returncode == 1 and "in use by another program" in json.loads(in_use.stdout)["error"]
    assert unguarded.returncode == 2 and "--api-key" in unguarded.stderr
