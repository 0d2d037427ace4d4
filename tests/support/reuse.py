"""Compare a reply that starts from the kept KV cache with one that does not."""

import itertools

from engine.case import Message


def chat_of(*texts):
    return [Message(role, text) for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


async def ask_both_ways(service, question):
    """The second run is the lab's: a new generator, and the runtime's own sampling."""
    return await service.ask(question), await service.host.run(question, safety_checks=False)
