"""Run the server, and talk to it with each dialect's own client."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import anthropic
import httpx2
import ollama
import openai
import openai.lib.streaming.chat

from ui.server.access import Access
from ui.server.gateway import Usual
from ui.server.listening import LocalServer
from ui.server.request_log import RequestLog

DIALECTS = ("chat", "responses", "anthropic", "ollama")
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


class Clients:
    """They check each response against their makers' types, and never send a request twice."""

    def __init__(self, url, key="none"):
        strict = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
        self.url, self.http = url, httpx2.AsyncClient(base_url=url, timeout=150, limits=httpx2.Limits())
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **strict)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **strict)
        self.ollama = ollama.AsyncClient(url, headers={"Authorization": f"Bearer {key}"})

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(self.http.aclose(), self.openai.close(), self.anthropic.close(), self.ollama.close())

    async def post(self, route="/v1/chat/completions", headers=None, **body):
        return await self.http.post(route, json=body, headers=headers)

    @contextlib.asynccontextmanager
    async def streaming(self, route="/v1/chat/completions", **body):
        """Yield the lines of a stream. Leaving the block disconnects."""
        async with self.http.stream("POST", route, json=body | {"stream": True}) as response:
            assert response.status_code == 200, await response.aread()
            async with contextlib.aclosing(response.aiter_lines()) as lines:
                yield lines


@contextlib.asynccontextmanager
async def serving(service, access=None, **usual):
    """Yield clients of a server in this process, with its `log` and the `server` itself."""
    log, usual = RequestLog(), Usual(**{"device": "cpu", **usual})
    server = LocalServer(service, access or Access(port=0), lambda: usual, log)
    await server.start()
    try:
        async with Clients(server.url, server.access.api_key or "none") as clients:
            clients.log, clients.server = log.entries, server
            yield clients
    finally:
        await server.stop()


def said(text):
    return [{"role": "user", "content": text}]


@dataclass
class Heard:
    """A reply, whichever dialect it came in."""

    thinking: str
    text: str
    calls: list  # each as its name and its arguments
    finish: str
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None


@dataclass
class Talk:
    """One conversation. Each reply goes back into it as the client returned it, as a program would send it."""

    clients: Clients
    dialect: str
    model: str
    streams: bool = False
    tools: list = field(default_factory=list)
    history: list = field(default_factory=list)
    call_ids: list = field(default_factory=list)

    async def say(self, text=None, *, choice=None, schema=None, think=None, max_tokens=200):
        """`choice` is "required" or a tool's name."""
        self.history += said(text) if text else []
        return await getattr(self, f"_{self.dialect}")(choice, schema, think, max_tokens)

    async def give_results(self, *results):
        pairs = list(zip(self.call_ids, results, strict=True))
        blocks = [{"type": "tool_result", "tool_use_id": key, "content": text} for key, text in pairs]
        self.history += {
            "chat": [{"role": "tool", "tool_call_id": key, "content": text} for key, text in pairs],
            "responses": [{"type": "function_call_output", "call_id": key, "output": text} for key, text in pairs],
            "anthropic": said(blocks),
            "ollama": [{"role": "tool", "tool_name": key, "content": text} for key, text in pairs],
        }[self.dialect]
        return await self.say()

    async def _chat(self, choice, schema, think, max_tokens):
        api, named = self.clients.openai.chat.completions, {"type": "function", "function": {"name": choice}}
        request = _given(
            model=self.model, messages=self.history, max_tokens=max_tokens, temperature=0,
            tools=[{"type": "function", "function": tool} for tool in self.tools] or None,
            tool_choice=choice if choice in (None, "required") else named,
            response_format=schema and {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}},
            reasoning_effort=think and "high",
        )  # fmt: skip
        if self.streams:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await api.create(**request, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = await api.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        self.history.append(message.model_dump(warnings=False))
        self.call_ids = [call.id for call in message.tool_calls or []]
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
        tokens = usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens_details.cached_tokens
        thinking = getattr(message, "reasoning_content", "")
        return Heard(thinking, message.content or "", calls, reply.choices[0].finish_reason, *tokens)

    async def _responses(self, choice, schema, think, max_tokens):
        api = self.clients.openai.responses
        request = _given(
            model=self.model, input=self.history, max_output_tokens=max_tokens, temperature=0,
            tools=[{"type": "function", **tool} for tool in self.tools] or None,
            tool_choice=choice if choice in (None, "required") else {"type": "function", "name": choice},
            text=schema and {"format": {"type": "json_schema", "name": "it", "schema": schema}},
            reasoning=think and {"effort": "high"},
        )  # fmt: skip
        if self.streams:
            async with api.stream(**request) as stream:
                events = [event async for event in stream]
            reply, deltas = events[-1].response, [e.delta for e in events if e.type == "response.output_text.delta"]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert "".join(deltas) == reply.output_text
        else:
            reply = await api.create(**request)
        self.history += [item.model_dump(warnings=False) for item in reply.output]
        called, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        self.call_ids, calls = [c.call_id for c in called], [(c.name, json.loads(c.arguments)) for c in called]
        thinking = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        tokens = usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens
        return Heard(thinking, reply.output_text, calls, reply.status, *tokens)

    async def _anthropic(self, choice, schema, think, max_tokens):
        api = self.clients.anthropic.messages
        tools = [{"input_schema" if key == "parameters" else key: it for key, it in t.items()} for t in self.tools]
        request = _given(
            model=self.model, messages=self.history, max_tokens=max_tokens, extra_body={"temperature": 0},
            tools=tools or None,
            tool_choice=choice and ({"type": "any"} if choice == "required" else {"type": "tool", "name": choice}),
            output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
            thinking=think and {"type": "adaptive"},
        )  # fmt: skip
        if self.streams:
            async with api.stream(**request) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await api.create(**request)
        self.history.append({"role": "assistant", "content": reply.content})
        called, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        self.call_ids, calls = [block.id for block in called], [(block.name, block.input) for block in called]
        thinking, text = (
            "".join(getattr(b, kind) for b in reply.content if b.type == kind) for kind in ("thinking", "text")
        )
        tokens = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens, usage.cache_read_input_tokens
        return Heard(thinking, text, calls, reply.stop_reason, *tokens)

    async def _ollama(self, choice, schema, think, max_tokens):
        assert choice is None, "Ollama's client cannot require a call"
        tools, options = [{"function": tool} for tool in self.tools], {"temperature": 0, "num_predict": max_tokens}
        reply = await self.clients.ollama.chat(
            self.model, self.history, tools=tools, stream=self.streams, think=think, format=schema, options=options
        )
        parts = [part async for part in reply] if self.streams else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        thinking, text = ("".join(part.message.get(kind) or "" for part in parts) for kind in ("thinking", "content"))
        called, last = [call for part in parts for call in part.message.tool_calls or []], parts[-1]
        self.history.append(ollama.Message(role="assistant", content=text, thinking=thinking, tool_calls=called))
        self.call_ids, calls = (
            [c.function.name for c in called],
            [(c.function.name, c.function.arguments) for c in called],
        )
        return Heard(thinking, text, calls, last.done_reason, last.prompt_eval_count, last.eval_count, None)


def _given(**fields):
    return {name: value for name, value in fields.items() if value is not None}
