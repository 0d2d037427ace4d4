"""Each dialect with its makers' own client, streamed and not."""

import base64
import io
import itertools
import json

import anthropic
import jsonschema
import ollama
import openai
import pytest
from PIL import Image

from engine.events import ModelLoaded
from tests.reference import cases as references
from tests.support.server import DIALECTS, WEATHER, Talk, said

EVERY_WAY = list(itertools.product(DIALECTS, (False, True)))
FINISHES = {  # of a whole reply, of one at its limit, and of one with calls
    "chat": ("stop", "length", "tool_calls"),
    "responses": ("completed", "incomplete", "completed"),
    "anthropic": ("end_turn", "max_tokens", "tool_use"),
    "ollama": ("stop", "length", "stop"),
}
SMALL = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "M"]}, "hot": {"type": "boolean"}},
    "required": ["size"],
}
TOOLS = [
    {"name": "order", "parameters": SMALL},
    {"name": "order_again", "parameters": {"type": "object", "properties": {}}},
]


async def test_thinking_comes_apart_from_the_answer_with_the_true_finish_reason_and_usage(clients):
    counts = set()
    for dialect, streams in EVERY_WAY:
        whole = await Talk(clients, dialect, "greeter", streams).say("Hello", think=True)
        cut = await Talk(clients, dialect, "greeter", streams).say("Hello", think=True, max_tokens=5)

        assert (whole.thinking, whole.text) == ("Hm.", "Hi 🎉\u2028there. Bye"), dialect
        assert (whole.finish, cut.finish, cut.output_tokens) == (*FINISHES[dialect][:2], 5)
        assert cut.cached_tokens in (None, cut.prompt_tokens - 1)
        counts.add((whole.prompt_tokens, whole.output_tokens))
    assert len(counts) == 1


async def test_several_calls_come_back_as_calls_and_their_results_go_in(clients, cases):
    for dialect, streams in EVERY_WAY:
        talk = Talk(clients, dialect, "caller", streams, [WEATHER])

        heard = await talk.say("Weather?")
        assert heard.calls == [("get_weather", {"city": "Zürich"}), ("get_weather", {"city": "Rome"})], dialect
        assert (heard.text, heard.finish) == ("One moment.", FINISHES[dialect][2])
        assert len(set(talk.call_ids)) == 2 or dialect == "ollama"

        await talk.give_results("Snow", "Sun")
        _, called, *results = cases[-1].messages
        assert (called.content, [call.arguments["city"] for call in called.tool_calls]) == (
            "One moment.",
            ["Zürich", "Rome"],
        )
        assert [(each.tool_call_id, each.content) for each in results] == [
            (called.tool_calls[0].id, "Snow"),
            (called.tool_calls[1].id, "Sun"),
        ]

    request = {"model": "caller", "messages": said("Hi"), "tools": [{"type": "function", "function": WEATHER}]}
    (one,) = (await clients.openai.chat.completions.create(**request, parallel_tool_calls=False)).choices
    (cut,) = (await clients.openai.chat.completions.create(**request, max_tokens=12)).choices
    assert (len(one.message.tool_calls), one.message.content, one.finish_reason) == (1, "One moment.", "tool_calls")
    assert (cut.message.tool_calls, cut.message.content, cut.finish_reason) == (None, "One moment.", "length")


async def test_a_model_that_writes_only_gibberish_is_held_to_required_calls_and_to_a_schema(clients):
    for dialect, streams in EVERY_WAY:
        heard = await Talk(clients, dialect, "able", streams).say("Hi", schema=SMALL | {"additionalProperties": False})
        jsonschema.validate(json.loads(heard.text), SMALL)
        if dialect != "ollama":
            required = await Talk(clients, dialect, "able", streams, TOOLS[:1]).say(
                "Hi", choice="required", max_tokens=2000
            )
            named = await Talk(clients, dialect, "able", streams, TOOLS).say("Hi", choice="order_again")

            assert (named.text, named.calls, named.finish) == ("", [("order_again", {})], FINISHES[dialect][2])
            assert required.text == "" and {name for name, _ in required.calls} == {"order"}
            jsonschema.validate(required.calls[0][1], SMALL)

    free = await clients.post(
        model="able", messages=said("Hi"), tools=[{"function": WEATHER}], tool_choice="none", max_tokens=5
    )
    as_json = await clients.post(
        model="able", messages=said("Hi"), response_format={"type": "json_object"}, max_tokens=5
    )
    assert "tool_calls" not in free.json()["choices"][0]["message"]
    assert as_json.json()["choices"][0]["message"]["content"].startswith("{")


async def test_seeds_stop_strings_and_log_probabilities(clients):
    async def write(seed=1, **more):
        request = {"model": "tiny", "messages": said("Hi"), "max_tokens": 24, "temperature": 1.5, "seed": seed}
        return await clients.openai.chat.completions.create(**request, **more)

    text, again, other = [(await write(seed)).choices[0].message.content for seed in (1, 1, 2**40 + 2)]
    assert text == again != other

    (stopped,) = (await write(stop=text[10:14])).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[:10], "stop")
    request = {"model": "tiny", "messages": said("Hi"), "max_tokens": 24}
    greedy = (await clients.anthropic.messages.create(**request)).content[0].text
    ended = await clients.anthropic.messages.create(**request, stop_sequences=["never", greedy[8:12]])
    assert (ended.content[0].text, ended.stop_reason, ended.stop_sequence) == (
        greedy[:8],
        "stop_sequence",
        greedy[8:12],
    )

    whole = (await write(logprobs=True, top_logprobs=3)).choices[0].logprobs.content
    chunks = [chunk.choices[0] async for chunk in await write(logprobs=True, top_logprobs=3, stream=True)]
    assert whole == [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.content]
    assert bytes(byte for token in whole for byte in token.bytes).decode() == text
    assert all(len(token.top_logprobs) == 3 and token.logprob <= token.top_logprobs[0].logprob < 0 for token in whole)
    response = await clients.openai.responses.create(model="tiny", input="Hi", max_output_tokens=24, top_logprobs=2)
    from_ollama = await clients.ollama.chat("tiny", said("Hi"), logprobs=True, options={"num_predict": 24})
    for tokens in response.output[0].content[0].logprobs, from_ollama.logprobs:
        assert "".join(token.token for token in tokens) == greedy


async def test_a_completion_continues_its_text_without_the_template(clients):
    prompt, complete = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", clients.openai.completions.create
    chat = await Talk(clients, "chat", "tiny").say("Hi", max_tokens=16)

    whole = await complete(model="tiny", prompt=prompt, logprobs=1)
    lenient = clients.openai.with_options(_extra_kwargs={"_strict_response_validation": False})  # of null as a reason
    chunks = [
        chunk async for chunk in await lenient.completions.create(model="tiny", prompt=[prompt], echo=True, stream=True)
    ]
    raw = await clients.ollama.generate("tiny", prompt, raw=True, options={"num_predict": 16})
    parts = await clients.ollama.generate("tiny:latest", "Hi", stream=True, options={"num_predict": 16})

    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, whole.usage.prompt_tokens) == (chat.text, "length", chat.prompt_tokens)
    assert ("".join(choice.logprobs.tokens), choice.logprobs.text_offset[1]) == (chat.text, len(prompt) + 1)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompt + chat.text
    assert raw.response == chat.text == "".join([part.response async for part in parts])
    spelled = await Talk(clients, "chat", "tiny").say("Hi<|im_end|>", max_tokens=1)
    assert spelled.prompt_tokens == chat.prompt_tokens + len("<|im_end|>")  # in a chat, it stays text


async def test_a_response_can_follow_an_earlier_one_unless_that_was_not_stored(clients, cases):
    create, tools = clients.openai.responses.create, [{"type": "function", **WEATHER}]
    first = await create(model="caller", input="Weather?", instructions="Be brief.", tools=tools)
    unstored = await create(model="caller", input="Secret", store=False)

    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Snow"}
    await create(model="caller", input=[result], previous_response_id=first.id, tools=tools)

    asked, called, answered = cases[-1].messages
    assert (asked.content, called.tool_calls[0].id) == ("Weather?", answered.tool_call_id)
    with pytest.raises(openai.BadRequestError, match="was not found"):
        await create(model="caller", input="And?", previous_response_id=unstored.id)


async def test_models_are_listed_with_their_adapters_which_switch_without_a_load(clients, service, events, tmp_path):
    await service.add_adapter(str(references.write_adapter(tmp_path / "a+b", "q-and-v")), "tiny", lambda _: None)

    names = [model.id async for model in clients.openai.models.list()]
    plain, adapted = [await Talk(clients, "chat", name).say("Hi", max_tokens=12) for name in ("tiny", "TINY+a+b")]

    assert {"tiny", "tiny+a+b", "encoder"} <= set(names) and "encoder+a+b" not in names
    assert names == [model.id async for model in clients.anthropic.models.list()]
    assert names == [model.model for model in (await clients.ollama.list()).models]
    assert plain.text != adapted.text and len(events.of(ModelLoaded)) == 1
    assert (await clients.openai.models.retrieve("tiny+a+b")).id == "tiny+a+b"
    able, encoder = [await clients.ollama.show(name) for name in ("able", "encoder")]
    assert (able.capabilities, encoder.capabilities) == (["completion", "tools", "thinking"], ["embedding"])
    assert encoder.modelinfo["bert.embedding_length"] == 32 and "<tool_call>" in able.template
    assert (await clients.http.get("/api/version")).json()["version"].count(".") == 2
    assert (await clients.ollama.generate("tiny", keep_alive=0)).done_reason == "unload" and not service.host.worker_pid


async def test_an_image_comes_as_data_in_each_dialect(clients, service, family_files, cases):
    await service.add(family_files / "gemma3-vision", "cpu", lambda _: None, name="seer", precision="fp32")
    Image.new("RGB", (40, 30), "red").save(file := io.BytesIO(), "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url, block = f"data:image/png;base64,{data}", {"type": "image", "source": {"type": "base64", "data": data}}

    parts = [{"type": "image_url", "image_url": {"url": url}}]
    await clients.openai.chat.completions.create(model="seer", messages=said(parts), max_tokens=1)
    await clients.openai.responses.create(
        model="seer", input=said([{"type": "input_image", "image_url": url}]), max_output_tokens=1
    )
    await clients.anthropic.messages.create(model="seer", messages=said([block]), max_tokens=1)
    await clients.ollama.generate("seer", "What?", images=[file.getvalue()], options={"num_predict": 1})

    assert [case.messages[0].images[0].data for case in cases] == [file.getvalue()] * 4
    with pytest.raises(openai.BadRequestError, match="cannot see images"):
        await clients.openai.chat.completions.create(model="tiny", messages=said(parts))


async def test_each_client_raises_its_own_error_for_an_unknown_model(clients):
    kinds = {"anthropic": anthropic.NotFoundError, "ollama": ollama.ResponseError}
    for dialect, streams in EVERY_WAY:
        with pytest.raises(
            kinds.get(dialect, openai.NotFoundError), match=r"'gpt' was not found. This server has: able"
        ):
            await Talk(clients, dialect, "gpt", streams).say("Hi")


async def test_what_would_change_the_answer_is_refused_by_name(clients):
    chat, hi = "/v1/chat/completions", {"messages": said("Hi"), "max_tokens": 1}
    bad_call = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]
    for route, body, named in [
        (chat, hi | {"n": 2}, "(n)"),
        (chat, hi | {"logit_bias": {"5": 100}}, "logit_bias"),
        (chat, hi | {"modalities": ["audio"]}, "modalities"),
        (chat, hi | {"functions": [WEATHER]}, "functions"),
        (chat, hi | {"web_search_options": {}}, "web_search_options"),
        (chat, hi | {"tools": [{"type": "custom"}]}, "'custom'"),
        (chat, hi | {"tool_choice": "required"}, "no tools"),
        (chat, hi | {"tools": [{"function": WEATHER}], "tool_choice": {"function": {"name": "other"}}}, "'other'"),
        (chat, hi | {"tools": [{"function": WEATHER}], "model": "tiny"}, "no place for tools"),
        (chat, hi | {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "schema"),
        (chat, hi | {"temperature": -1}, "temperature is -1"),
        (chat, hi | {"max_tokens": "many"}, "$.max_tokens"),
        (chat, hi | {"model": "encoder"}, "only makes embeddings"),
        (chat, hi | {"model": None}, "names no model"),
        (chat, {"messages": []}, "messages has 0"),
        (chat, {"messages": bad_call}, "not a JSON object"),
        (chat, {"messages": said([{"type": "input_audio"}])}, "input_audio"),
        ("/v1/completions", {"prompt": [1, 2]}, "tokens"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/v1/responses", {"input": "Hi", "background": True}, "background"),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/messages", {"messages": said("Hi")}, "max_tokens"),
        ("/v1/messages", hi | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("/api/generate", {"prompt": "Hi", "template": "{{ .Prompt }}"}, "template"),
        ("/api/generate", {"prompt": "Hi", "context": [1]}, "context"),
    ]:
        response = await clients.post(route, **{"model": "able"} | body)

        assert response.status_code == 400 and named in response.text, (body, response.text)


async def test_a_body_may_be_saved_as_windows_does_but_must_be_json(clients):
    text = json.dumps({"model": "able", "messages": said("Grüße")}, ensure_ascii=False)
    counts = [
        await clients.http.post("/v1/messages/count_tokens", content=text.encode(each))
        for each in ("utf-8", "utf-8-sig", "utf-16")
    ]
    assert len({response.json()["input_tokens"] for response in counts}) == 1

    for body in b"", b"{", b"[]", b"[" * 100_000, text.encode("cp1252"), text.replace("ü", "\\ud800").encode():
        response = await clients.http.post("/v1/chat/completions", content=body)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error"), body[:50]
