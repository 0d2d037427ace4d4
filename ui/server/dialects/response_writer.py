"""Write a reply as OpenAI's Responses API does: a list of items, each of which is opened, filled and closed."""

import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

from engine.case import Outcome, ToolCall
from ui.server.dialects import openai
from ui.server.errors import ApiError
from ui.server.writer import Json, Piece, Text, Writer, is_cut, new_id

_PART_TYPES = {"thinking": "reasoning_text", "answer": "output_text"}


class ResponseWriter(Writer):
    """`repeated` holds the fields that come from the request. `on_end` gets the response's id and its Outcome."""

    def __init__(self, repeated: Json, on_end: Callable[[str, Outcome], None]) -> None:
        super().__init__()
        self._id, self._created, self._repeated, self._on_end = new_id("resp_"), int(time.time()), repeated, on_end
        self._numbers, self._items = itertools.count(), list[Json]()  # those that are closed
        self._pieces: list[Text] = []  # of the item that is open
        self._item_id = ""

    def begin(self) -> Iterator[Json]:
        for kind in "created", "in_progress":
            yield self._event(kind, response=self._response("in_progress"))

    def add(self, piece: Piece) -> Iterator[Json]:
        if isinstance(piece, ToolCall):
            yield from self._close()
            yield from self._call(piece)
            return
        if not self._pieces or self._pieces[0].kind != piece.kind:
            yield from self._close()
            yield from self._open(piece.kind)
        self._pieces.append(piece)
        logprobs = {"logprobs": openai.logprob_list(piece.logprobs, [])} if piece.kind == "answer" else {}
        yield self._part_event(f"{_PART_TYPES[piece.kind]}.delta", delta=piece.text, **logprobs)

    def end(self, outcome: Outcome) -> Iterator[Json]:
        if not self._items and not self._pieces:
            yield from self.add(Text("answer", "", []))
        yield from self._close(status := _status(outcome))
        self._on_end(self._id, outcome)
        yield self._event(status, response=self.whole(outcome))

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield self._event("", code=error.code, message=str(error), param=error.param) | {"type": "error"}
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield self._event("failed", response=self._response("failed") | {"error": cause})

    def whole(self, outcome: Outcome) -> Json:
        usage = {
            "input_tokens": outcome.prompt_tokens,
            "input_tokens_details": {"cached_tokens": outcome.reused_tokens, "cache_write_tokens": 0},
            "output_tokens": outcome.output_tokens,
            "output_tokens_details": {"reasoning_tokens": outcome.thinking_tokens},
            "total_tokens": outcome.prompt_tokens + outcome.output_tokens,
        }
        details = {"reason": "max_output_tokens"} if is_cut(outcome) else None
        return self._response(_status(outcome)) | {"usage": usage, "incomplete_details": details}

    def _open(self, kind: str) -> Iterator[Json]:
        self._item_id = new_id("rs_" if kind == "thinking" else "msg_")
        yield self._item_event("added", self._item(kind, [], "in_progress"))
        yield self._part_event("content_part.added", part=_part(kind, []))

    def _close(self, status: str = "completed") -> Iterator[Json]:
        pieces, self._pieces = self._pieces, []
        if pieces:
            part = _part(kind := pieces[0].kind, pieces)
            yield self._part_event(
                f"{part['type']}.done", **{key: part[key] for key in part.keys() & {"text", "logprobs"}}
            )
            yield self._part_event("content_part.done", part=part)
            yield self._item_event("done", item := self._item(kind, [part], status))
            self._items.append(item)

    def _call(self, call: ToolCall) -> Iterator[Json]:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        item = {"type": "function_call", "id": new_id("fc_"), "call_id": f"call_{call.id}", "name": call.name}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._event("function_call_arguments.delta", delta=arguments, **place)
        yield self._event("function_call_arguments.done", arguments=arguments, name=call.name, **place)
        yield self._item_event("done", item := item | {"arguments": arguments, "status": "completed"})
        self._items.append(item)

    def _item(self, kind: str, content: list[Json], status: str) -> Json:
        own: Json = (
            {"type": "reasoning", "summary": []} if kind == "thinking" else {"type": "message", "role": "assistant"}
        )
        return own | {"id": self._item_id, "status": status, "content": content}

    def _response(self, status: str) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self._created, "model": self.model}
        state = {
            "status": status,
            "output": list(self._items),
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        return head | state | self._repeated

    def _item_event(self, what: str, item: Json) -> Json:
        return self._event(f"output_item.{what}", output_index=len(self._items), item=item)

    def _part_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._item_id, output_index=len(self._items), content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(kind: str, pieces: list[Text]) -> Json:
    part: Json = {"type": _PART_TYPES[kind], "text": "".join(piece.text for piece in pieces)}
    logprobs = openai.logprob_list((token for piece in pieces for token in piece.logprobs), [])
    return part | ({"annotations": [], "logprobs": logprobs} if kind == "answer" else {})


def _status(outcome: Outcome) -> str:
    return "incomplete" if is_cut(outcome) else "completed"
