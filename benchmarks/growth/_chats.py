"""What the benchmarks of the history share."""

import contextlib

from engine.chats.records import Chat, Turn, TurnRequest
from engine.chats.store import History, history_path


def chat_of(*turns: Turn) -> Chat:
    return Chat(title=turns[0].prompt, turns=list(turns))


def turn_of(prompt: str, reply: str = "") -> Turn:
    return Turn(prompt=prompt, reply=reply, state="done", request=TurnRequest(model="model"))


def store_chats(count: int) -> None:
    """Fill the history with chats of one question and an answer of 100 words."""
    reply = "The tide is high at noon, and low at dusk. " * 10
    with contextlib.closing(History(history_path())) as history:
        for first in range(0, count, 1000):
            history.merge([chat_of(turn_of(f"Question {number}", reply)) for number in range(first, first + 1000)])
