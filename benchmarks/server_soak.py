"""Send the window's server 1,000 requests from 32 clients, with disconnects and killed workers, while someone chats.

python -m benchmarks.server_soak MODEL [DEVICE]

The clients run in a process of their own, so that their memory is not counted. Use a data folder that can be spared.
"""

import asyncio
import collections
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from typing import Any

import httpx2
import psutil

from benchmarks import QUESTIONS
from engine.base import off_loop

CLIENTS, REQUESTS, WARM_UP_REQUESTS, TOKENS = 32, 1000, 100, 48
_ROUTES = ("/v1/chat/completions", "/v1/messages", "/api/chat")
_LEAVING_SHARE, _KILL_EVERY = 0.15, 50


async def ask(http: httpx2.AsyncClient, route: str, prompt: str, streams: bool) -> str | None:
    """Return the reply's text, or None if the request ended with an error."""
    body = {"messages": [{"role": "user", "content": prompt}], "stream": streams, "max_tokens": TOKENS}
    response = await http.post(
        route, json=body | {"temperature": 0, "options": {"num_predict": TOKENS, "temperature": 0}}
    )
    lines = (line.removeprefix("data: ") for line in response.text.split("\n"))
    events = [json.loads(line) for line in lines if line.startswith("{")]
    if any("error" in event for event in events):
        assert "crashed" in response.text, response.text
        return None
    return "".join(map(_text_in, events))


def _text_in(event: Any) -> str:
    part = (event.get("choices") or [event])[0]
    part = part.get("delta") or part.get("message") or (part.get("content") or [{}])[0]
    return str(part.get("text") or part.get("content") or "")


async def run_clients(url: str) -> None:
    """Print a line for each request: how it ended."""
    choices, numbers = random.Random(0), iter(range(REQUESTS))
    prompts = [f"{mark} {question}" for mark in "ABC" for question in QUESTIONS]

    async def client() -> None:
        for _ in numbers:
            prompt, leaves = choices.choice(prompts), choices.random() < _LEAVING_SHARE
            try:
                async with asyncio.timeout(choices.uniform(0, 2 * usual_s) if leaves else 600):
                    text = await ask(http, choices.choice(_ROUTES), prompt, choices.random() < 0.5)
                print("crashed" if text is None else "right" if text == expected[prompt] else "WRONG", flush=True)
            except TimeoutError:
                print("left" if leaves else "NEVER ENDED", flush=True)

    async with httpx2.AsyncClient(base_url=url, timeout=None) as http:
        began_s = time.perf_counter()
        expected = {prompt: await ask(http, _ROUTES[0], prompt, False) for prompt in prompts}
        usual_s = (time.perf_counter() - began_s) / len(prompts) * CLIENTS / 2
        print(f"{len(set(expected.values()))} different replies to {len(prompts)} prompts", file=sys.stderr)
        await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def soak(model: str, device: str) -> None:
    from ui.desktop.app import show_window  # the clients' process does without Qt

    window, endings, waits_s = show_window(), collections.Counter[str](), list[float]()
    host, state, server = window.controller.service.host, window.chat.state, window.server_control
    window.controller.remember(backend="direct")
    window.controller.select(model=model, device=device)
    window.show_view(window.server)
    server.configure(server_is_on=True, server_port=0)
    while not server.url:
        await asyncio.sleep(0.05)

    async def chat() -> None:
        while True:
            await asyncio.sleep(2)
            window.chat.new_chat()
            await state.settled()
            began_s = time.perf_counter()
            window.chat.composer.editor.setPlainText("Hello")
            window.chat.composer.button.click()
            await state.settled()
            while state.is_busy and not state.conversation.turns[-1].reply:
                await asyncio.sleep(0.01)
            waits_s.extend([time.perf_counter() - began_s] if state.conversation.turns[-1].reply else [])
            state.stop()
            await state.reply_over()

    def kill_worker() -> None:
        if host.worker_pid:
            with contextlib.suppress(psutil.Error):
                psutil.Process(host.worker_pid).kill()

    def memory_bytes() -> int:
        return sum(psutil.Process(pid).memory_info().rss for pid in (None, host.worker_pid))

    line = [sys.executable, "-m", __spec__.name, "--clients", server.url]
    clients, chatting, sizes = subprocess.Popen(line, stdout=subprocess.PIPE, text=True), None, list[int]()
    assert clients.stdout
    while ending := (await off_loop(clients.stdout.readline)).strip():
        endings[ending] += 1
        chatting = chatting or asyncio.create_task(chat())
        if ending == "right" and host.worker_pid and endings.total() >= WARM_UP_REQUESTS:
            sizes.append(memory_bytes())
        if endings.total() % _KILL_EVERY == _KILL_EVERY // 2:
            asyncio.get_running_loop().call_later(random.uniform(0, 1), kill_worker)
    assert clients.wait() == 0 and chatting and (chatting.cancel() or chatting.result())
    first, last = (statistics.median(part) for part in (sizes[:50], sizes[-50:]))
    print(f"{endings.total()} requests ended: {dict(endings)}")
    usual_s = statistics.median(waits_s)
    print(f"Chat got its turn {len(waits_s)} times, after {usual_s:.2f} s, and at most {max(waits_s):.2f} s")
    print(f"The window and the worker went from {first / 2**20:.0f} to {last / 2**20:.0f} MB: {last / first:.3f}")
    server.switch(False)
    await window.controller.close()


def main(model: str, device: str = "cpu") -> None:
    import qasync  # as above
    from PySide6.QtWidgets import QApplication

    with qasync.QSelectorEventLoop(QApplication([])) as loop:
        loop.run_until_complete(soak(model, device))


if __name__ == "__main__":
    asyncio.run(run_clients(sys.argv[2])) if sys.argv[1] == "--clients" else main(*sys.argv[1:])
