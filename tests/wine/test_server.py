"""The server on DirectML, from the command and from the window. The makers' clients are slow to import here."""

import asyncio

import httpx2

from engine.models.library import Library
from engine.providers import DeviceList
from tests.reference.encoders import TEXTS, expected, write_encoder
from tests.support import serve_command, until
from tests.wine.machine import cause_access_violation

MESSAGES = [{"role": "user", "content": "Go on"}]


def test_the_command_serves_a_reply_and_embeddings_on_directml(home, model, tmp_path):
    Library(home / "models").add(write_encoder(tmp_path / "encoder"), None, None, "dml", lambda _: None)
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}

    with serve_command("--backend", "direct", "--device", "gpu:0", "--context", 128, "--verbose") as process:
        with httpx2.Client(base_url=process.url, timeout=150) as http:
            chat = http.post(
                "/api/chat", json={"model": model, "messages": MESSAGES, "format": schema, "stream": False}
            )
            embedded = http.post("/api/embed", json={"model": "encoder", "input": TEXTS})
        lines = [process.stderr.readline().decode() for _ in range(2)]

    assert chat.json()["message"]["content"] == '{"a": 1}'
    assert abs(embedded.json()["embeddings"] - expected("bert")).max() < 0.001
    assert all(DeviceList().resolve("gpu:0").name in line for line in lines), lines


async def test_the_window_serves_on_directml_and_names_an_access_violation(open_window, model):
    window = await open_window()
    host, server, request = window.controller.service.host, window.server_control, {"messages": MESSAGES}
    window.controller.remember(backend="genai")
    window.controller.set_context(2048)
    server.configure(server_is_on=True, server_port=0)

    async with httpx2.AsyncClient(base_url=await until(lambda: server.url), timeout=150) as http:
        crashing = asyncio.create_task(http.post("/v1/chat/completions", json=request))
        await until(lambda: host.replies and host.replies[0].so_far().text, 120)
        cause_access_violation(host.worker_pid)

        assert "0xC0000005" in (await crashing).json()["error"]["message"]
        assert (await http.post("/v1/messages", json=request | {"max_tokens": 2})).json()["usage"]["output_tokens"] == 2
    assert [entry.state for entry in server.log.entries] == ["failed", "done"]
    assert server.log.entries[0].run.outcome.device.provider == "dml"
