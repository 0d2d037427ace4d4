"""What users have reported of other local servers. The calls of tools in each dialect are in test_dialects."""

import asyncio
import json
import re
import shutil

import anthropic
import openai
import psutil
import pytest

from tests.support import case, posix_only, until
from tests.support.models import set_template
from tests.support.server import DIALECTS, WEATHER, Talk, said, serving
from ui.server import limits
from ui.server.access import Access
from ui.server.errors import ApiError


async def test_tokens_are_counted_as_they_are_read_and_an_unknown_route_is_a_404(clients):
    request = {
        "model": "caller",
        "system": "Be brief.",
        "messages": said("Hello"),
        "tools": [{"name": "f", "input_schema": {}}],
    }

    count = await clients.anthropic.beta.messages.count_tokens(**request)  # which adds ?beta=true
    assert count.input_tokens == (await clients.anthropic.messages.create(**request, max_tokens=1)).usage.input_tokens

    responses = [await clients.post(route) for route in ("/v1/messages/batches", "/v1/audio/speech", "/api/pull")]
    as_anthropic, as_openai, as_ollama = (response.json()["error"] for response in responses)
    assert [response.status_code for response in responses] == [404] * 3
    assert (as_anthropic["type"], as_openai["code"], type(as_ollama)) == ("not_found_error", "unknown_url", str)
    assert (await clients.http.get("/v1/messages")).status_code == 405


async def test_system_messages_may_stand_anywhere_and_the_cache_survives_them(clients, cases):
    roles = "system", "developer", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": f"{role} {at} " * 10} for at, role in enumerate(roles)]

    first, second = [
        (await clients.post(model="able", messages=messages[:count], max_tokens=1)).json() for count in (3, 6)
    ]

    system, _, _, last = cases[-1].messages
    assert system.content == f"{messages[0]['content']}\n\n{messages[1]['content']}"
    assert (last.role, last.content) == ("user", f"{messages[4]['content']}\n\n{messages[5]['content']}")
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["prompt_tokens"]


async def test_an_error_of_the_template_is_a_400(library, service, tiny, tmp_path):
    set_template(shutil.copytree(tiny, tmp_path / "fussy"), "{{ raise_exception('Roles must alternate') }}")
    async with serving(service, model=str(tmp_path / "fussy")) as clients:
        response = await clients.post(model="fussy", messages=said("Hi"), stream=True)

    assert response.status_code == 400 and "Roles must alternate" in response.text


async def test_a_billing_header_that_changes_does_not_spoil_the_cache(clients, cases):
    for mark in "fa690", "0b12c":
        texts = f"x-anthropic-billing-header: cc_version=2.1; cch={mark};", "You are an agent. " * 10
        system = [{"type": "text", "text": text} for text in texts]
        reply = await clients.anthropic.messages.create(model="able", system=system, messages=said("Hi"), max_tokens=1)

    assert cases[-1].messages[0].content == texts[1]
    assert reply.usage.input_tokens == 1 and reply.usage.cache_read_input_tokens > len(texts[1])


async def test_nothing_is_dropped_and_the_list_the_check_and_the_error_have_one_context(library, service):
    async with serving(service, context=100) as clients:
        messages = [*said("a" * 40), {"role": "assistant", "content": "b" * 40}, *said("c")]
        needed = (await clients.anthropic.messages.count_tokens(model="tiny", messages=messages)).input_tokens

        for dialect in DIALECTS:
            with pytest.raises(Exception, match=f"{needed} tokens.* holds 100. Shorten it by {needed - 99} ") as raised:
                await Talk(clients, dialect, "tiny", streams=True, history=list(messages)).say()
            assert raised.value.status_code == 400
            assert not isinstance(raised.value, openai.APIError) or raised.value.code == "context_length_exceeded"
            assert not isinstance(
                raised.value, anthropic.APIError
            ) or f"prompt is too long: {needed} tokens > 100" in str(raised.value)

        heard = await Talk(clients, "anthropic", "tiny").say("Hi", max_tokens=1000)
        assert (heard.prompt_tokens + heard.output_tokens, heard.finish) == (100, "model_context_window_exceeded")
        assert (await clients.openai.models.retrieve("tiny")).context_length == 100


async def test_the_default_context_is_listed_too_and_not_the_models_own_limit(clients, service):
    listed = (await clients.openai.models.retrieve("tiny")).context_length

    assert listed == (await service.ask(case("tiny"))).context < 131072
    for size in 200_000, 20_000_000:  # each character is a token
        error = (await clients.post(model="tiny", messages=said("a" * size))).json()["error"]
        estimate = int(re.search(rf"about (\d+) tokens.* holds {listed}\.", error["message"])[1])
        assert error["code"] == "context_length_exceeded" and 0.9 < estimate / size < 1.1


async def test_a_stream_ends_with_its_reason_then_its_usage_then_done(clients):
    async with clients.streaming(
        model="tiny", messages=said("Hi"), max_tokens=3, stream_options={"include_usage": True}
    ) as lines:
        *events, done = [line.removeprefix("data: ") async for line in lines if line.startswith("data: ")]

    *chunks, usage = map(json.loads, events)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4 + ["length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")
    assert {key for chunk in chunks for key in chunk} <= openai.types.chat.ChatCompletionChunk.model_fields.keys()


@posix_only
async def test_a_waiting_stream_gets_pings_and_a_client_that_leaves_costs_nothing(clients, service, cases, monkeypatch):
    monkeypatch.setattr(limits, "PING_INTERVAL_S", 0.02)
    await Talk(clients, "chat", "tiny").say("Hi", max_tokens=1)
    (worker := psutil.Process(service.host.worker_pid)).suspend()

    async with clients.streaming(model="tiny", messages=said("long " * 3000)) as reading:
        await asyncio.wait_for(anext(line async for line in reading if line == ": ping"), 30)
        await until(lambda: clients.log[-1].state == "running")
        async with clients.streaming("/v1/messages", model="tiny", messages=said("Queued"), max_tokens=5) as queued:
            await asyncio.wait_for(anext(line async for line in queued if line == "event: ping"), 30)
        await until(lambda: clients.log[-1].state == "cancelled")
    await until(lambda: clients.log[-2].state == "cancelled")
    worker.resume()

    again = await Talk(clients, "chat", "tiny").say("long " * 400, max_tokens=1)
    assert again.cached_tokens < 1000 and service.host.worker_pid == worker.pid  # it stopped after a chunk
    assert "Queued" not in [case.messages[0].content for case in cases]


async def test_host_and_origin_are_checked_even_when_the_server_is_shared(library, service):
    shared = Access("0.0.0.0", 0, "key", origins=("app://obsidian.md",), host_names=("pc.lan",))
    for host in "192.168.1.20:11435", "[fd00::2]", "100.64.0.7", "PC.lan:80", "localhost":
        shared.check_sender({"host": host, "origin": "app://obsidian.md"})
    for headers in (
        {"host": "evil.example"},
        {"host": "8.8.8.8"},
        {"host": "10.0.0.1", "origin": "http://a.example"},
        {},
    ):
        with pytest.raises(ApiError, match=r"not allowed|does not answer"):
            shared.check_sender(headers)

    async with serving(service, Access(port=0, origins=("app://obsidian.md/",))) as clients:
        get, asking = clients.http.get, {"access-control-request-method": "POST"}
        for headers in (
            {"host": "evil.example"}, {"host": "192.168.1.20"}, {"host": "127.0.0.1.evil.example"}, {"origin": "null"},
            {"host": "localhost@evil.example"}, {"origin": "http://localhost:3000"}, {"sec-fetch-site": "cross-site"},
        ):  # fmt: skip
            for response in (
                await get("/api/version", headers=headers),
                await clients.http.options("/v1/messages", headers=headers | asking),
            ):
                assert response.status_code == 403 and "access-control-allow-origin" not in response.headers, headers
        allowed = {"origin": "app://obsidian.md"}
        asked = await clients.http.options(
            "/v1/messages", headers=allowed | asking | {"access-control-request-headers": "x-api-key"}
        )
        for response, status in (
            (asked, 200),
            (await get("/", headers=allowed), 200),
            (await get("/no", headers=allowed), 404),
        ):
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (
                status,
                "app://obsidian.md",
            )


async def test_fields_that_only_tune_are_taken_or_ignored(clients, cases):
    tuning = {
        "top_k": 5,
        "repeat_penalty": 1.1,
        "mirostat": 2,
        "user": "u",
        "store": True,
        "logit_bias": {},
        "n": 1,
        "stop": None,
    }

    response = await clients.post(model="tiny", messages=said("Hi"), max_tokens=2, **tuning)

    assert response.status_code == 200 and (cases[0].options.top_k, cases[0].options.repetition_penalty) == (5, 1.1)


async def test_a_call_is_never_text_in_a_stream_and_each_has_its_id_and_index(clients):
    async with clients.streaming(model="caller", messages=said("Hi"), tools=[{"function": WEATHER}]) as lines:
        choices = [json.loads(line[6:])["choices"][0] async for line in lines if line.startswith("data: {")]

    calls = [call for choice in choices for call in choice["delta"].get("tool_calls", [])]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "One moment."
    assert [(call["index"], call["function"]["arguments"]) for call in calls] == [
        (0, '{"city": "Zürich"}'),
        (1, '{"city": "Rome"}'),
    ]
    assert calls[0]["id"] != calls[1]["id"] and choices[-1]["finish_reason"] == "tool_calls"


async def test_a_call_that_the_model_only_thinks_about_is_not_made(clients):
    for streams in False, True:
        heard = await Talk(clients, "chat", "muser", streams, [WEATHER]).say("Hi", think=True)

        assert (heard.calls, heard.text, heard.finish) == ([], "No.", "stop") and "Oslo" in heard.thinking


async def test_a_schema_takes_hold_after_the_thinking_or_the_thinking_is_off(clients, cases):
    schema = {"type": "object", "properties": {"a": {"const": True}}, "required": ["a"], "additionalProperties": False}

    thought = await Talk(clients, "chat", "reasoner", streams=True).say("Hi", schema=schema, think=True)
    at_once = await Talk(clients, "chat", "reasoner").say("Hi", schema=schema)

    assert (thought.thinking, thought.text) == ("Hm.", '{"a": true}')
    assert (at_once.thinking, at_once.text, cases[-1].options.think) == ("", '{"a": true}', False)


async def test_no_tools_schema_breaks_the_request(clients):
    sizes = {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 2, "maxItems": 2}
    schemas = {
        "refers": {
            "properties": {"sizes": sizes, "any": False},
            "required": ["sizes"],
            "$defs": {"size": {"const": 7}},
        },
        "bare": True,
        "open": {"type": "object", "properties": {"x": True}},
        "lacking": {"type": "object"},
        "impossible": {"type": "object", "properties": {"x": {"$ref": "#/nowhere"}}, "required": [[]]},
        "none": None,
    }
    tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]

    refers, none = [
        await Talk(clients, "chat", "able", tools=tools).say("Hi", choice=name) for name in ("refers", "none")
    ]
    any_of_them = await Talk(clients, "chat", "able", tools=tools).say("Hi", choice="required", max_tokens=60)

    assert refers.calls + none.calls == [("refers", {"sizes": [7, 7]}), ("none", {})]
    assert any_of_them.text == "" and any_of_them.output_tokens > 30
