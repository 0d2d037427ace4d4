"""Take what the user and the model wrote out of a run, and leave what is needed to repeat it with filler."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from engine.case import Case, Outcome
from engine.diagnostics.redaction import Redactor

Record = TypeVar("Record", bound=msgspec.Struct)


def private_texts(case: Case, outcomes: Iterable[Outcome]) -> list[str]:
    """Return the texts that a log or an error may quote, for a Redactor to hide."""
    return [*(each.content for each in case.messages), *(each.text for each in outcomes), *case.options.stop]


def without_messages(case: Case, outcomes: Iterable[Outcome]) -> Case:
    """Return the Case with filler in place of its messages, as long as the first of its runs found them to be."""
    if case.graph:
        return replace(case, graph=replace(case.graph, inputs=case.graph.inputs and "inputs.npz"))
    options = replace(case.options, stop=(), json_schema=None, tools=None, must_call=())
    length = next(filter(None, (outcome.prompt_tokens for outcome in outcomes)), case.prompt_tokens)
    return replace(case, options=options, messages=[], prompt_tokens=min(length or 1, 400_000))


def without_reply(outcome: Outcome) -> Outcome:
    return replace(
        outcome, text="", logprobs=[], thinking="", answer="", tool_calls=[], stop_string=None, embeddings=[]
    )


def redacted(record: Record, redactor: Redactor) -> Record:
    # An image stays bytes, which are not searched: a short name could occur in its Base64 by chance.
    document = redactor.document(msgspec.to_builtins(record, builtin_types=[bytes]))
    return msgspec.convert(document, type(record), builtin_types=[bytes])
