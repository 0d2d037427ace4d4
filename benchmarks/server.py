"""Measure `dmlchat serve` as a client sees it: a stream against `ask`, the cache of prefixes, and a disconnect.

python -m benchmarks.server MODEL|SHAPE [DEVICE]

A SHAPE, such as 360M, is a model with random weights.
"""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2

from benchmarks import QUESTIONS, STORY, random_model
from engine.providers import DeviceList

ROUNDS, DECODE_ROUNDS, TOKENS, PREFIX_TOKENS = 7, 21, 384, 2000
_REST_S = 2  # before each timed run, in which the worker of the one before ends, or reads its reply into the cache
_MAIN = [sys.executable, str(Path(__file__).parents[1] / "main.py")]


def chunks(http: httpx2.Client, prompt: str, tokens: int) -> Iterator[tuple[float, Any]]:
    """Yield the chunks of a streamed reply that have text or usage, each with the seconds since the request."""
    request = {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens, "temperature": 0}
    began_s, options = time.perf_counter(), {"stream": True, "stream_options": {"include_usage": True}}
    with http.stream("POST", "/v1/chat/completions", json=request | options) as response:
        for line in response.raise_for_status().iter_lines():
            chunk = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            if chunk and (chunk["usage"] or chunk["choices"][0]["delta"].get("content")):
                yield time.perf_counter() - began_s, chunk


def decode(http: httpx2.Client, model: list[str]) -> None:
    """`ask` reports the speed by the worker's own clock. The stream is timed by the client.

    The last token reaches it up to 50 ms late, so a short reply would measure that delay more than the speed.
    """
    ratios = []
    for _ in range(DECODE_ROUNDS):
        line = [*_MAIN, "ask", STORY, *model, "--max-tokens", str(TOKENS), "--temperature", "0", "--json"]
        asked = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)["tokens_per_second"]
        time.sleep(_REST_S)
        (first_s, _), *_, (last_s, _), (_, end) = chunks(http, STORY, TOKENS)
        ratios.append((end["usage"]["completion_tokens"] - 1) / (last_s - first_s) / asked)
        time.sleep(_REST_S)
    print(f"Decode through a stream / ask ({asked:.0f} tokens a second): {_spread(ratios)}")


def prefixes(http: httpx2.Client) -> None:
    def first_token_s(prompt: str) -> float:
        (seconds, _), *_ = chunks(http, prompt, 8)
        return seconds

    def prefix(mark: str) -> str:
        text = f"Notes {mark}."
        while _count(http, text) < PREFIX_TOKENS:
            text += " " + " ".join(QUESTIONS[:4])
        return text

    again, in_turns = [], []
    for number in range(3):
        one, other = prefix(f"A{number}"), prefix(f"B{number}")
        one_s = first_token_s(f"{one} {QUESTIONS[4]}")
        again.append(first_token_s(f"{one} {QUESTIONS[5]}") / one_s)
        other_s = first_token_s(f"{other} {QUESTIONS[4]}")
        for ending in QUESTIONS[6:8]:
            in_turns += [first_token_s(f"{one} {ending}") / one_s, first_token_s(f"{other} {ending}") / other_s]
    print(f"First token after a repeated prefix / the first time ({one_s:.1f} s): {_spread(again)}")
    print(f"The same when two conversations take turns: {_spread(in_turns)}")


def disconnects(http: httpx2.Client) -> None:
    """Leave a request after a moment, and time a short one that follows it. On an idle server that takes `idle_s`."""

    def short_s() -> float:
        (seconds, _), *_ = chunks(http, "Hi", 1)
        return seconds

    idle_s = min(short_s() for _ in range(3))
    for stage, prompt in ("decoding", STORY), ("reading a prompt", STORY * 200):
        waits_s = []
        for number in range(ROUNDS):
            body = {"messages": [{"role": "user", "content": f"{number} {prompt}"}]}
            with contextlib.suppress(httpx2.ReadTimeout):
                http.post("/v1/chat/completions", json=body, timeout=0.7 + number / 10)
            waits_s.append(short_s())
        print(f"First token after a client left while {stage}: at most {max(waits_s):.2f} s (idle: {idle_s:.2f})")


def _count(http: httpx2.Client, text: str) -> int:
    response = http.post("/v1/messages/count_tokens", json={"messages": [{"role": "user", "content": text}]})
    return int(response.json()["input_tokens"])


def _spread(ratios: list[float]) -> str:
    return f"median {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}"


def main(name: str, device: str = "cpu") -> None:
    if name in random_model.SHAPES:
        name = str(random_model.onnx_folder(name, DeviceList().resolve(device).layout))
    model = ["--model", name, "--device", device, "--backend", "direct"]
    with subprocess.Popen([*_MAIN, "serve", "--port", "0", "--json", *model], stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            with httpx2.Client(base_url=json.loads(server.stdout.readline())["url"], timeout=600) as http:
                list(chunks(http, "Hi", 8))
                decode(http, model)
                prefixes(http)
                disconnects(http)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
