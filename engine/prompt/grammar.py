"""Write the grammar that holds a reply to its JSON schema, or to calls of its tools, in llguidance's dialect of Lark.

The model's thinking stays free: the grammar takes hold where the answer begins.
"""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from engine.base.errors import UsageError
from engine.case import Options
from engine.models.abilities import ToolFormat
from engine.prompt.schema import grammar_for
from engine.prompt.thinking import CLOSING_TAGS
from engine.prompt.tool_calls import SYNTAXES, function_of

_MOST_CALLS = 16
_MARKER = re.compile(r"(<[^<>]+>|\[[A-Z_/]+\])")
_HARMONY_CALL = "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS"
_HARMONY_ANSWER = "<|channel|>final<|message|>"
_PLAIN_KEYS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


def is_constrained(options: Options) -> bool:
    """Return whether a reply needs a grammar. A `strict` tool needs one even if calling it is optional."""
    is_strict = any(function_of(tool).get("strict") is True for tool in options.tools or [])
    return options.json_schema is not None or bool(options.must_call) or is_strict


class GrammarWriter:
    """Writes one grammar. `token_id` looks a marker up in the model's vocabulary."""

    def __init__(self, options: Options, form: ToolFormat | None, token_id: Callable[[str], int | None]) -> None:
        self._options, self._form, self._token_id = options, form if options.tools else None, token_id
        self._is_harmony, self._rules = form == "harmony", ["TEXT: /(?s:.*)/"]

    def write(self, thinking_tag: str, *, begins_in_thinking: bool) -> str:
        """`thinking_tag` opens the model's thinking, and is empty if it has none."""
        options = self._options
        is_free = not options.must_call and options.json_schema is None
        answers = [self._calls(after_text=is_free)] if self._form else []
        if not options.must_call:
            text = self._free_text() if options.json_schema is None else self._rule(grammar_for(options.json_schema))
            answers.append(f"{self._spelled(_HARMONY_ANSWER)} {text}" if self._is_harmony else text)
        thinking = ""
        if thinking_tag and (begins_in_thinking or options.think or is_free):
            gap = '"assistant"' if self._is_harmony else r"/\n{0,2}/"
            thinking = f"{self._text_up_to(CLOSING_TAGS[thinking_tag])} {gap}"
            thinking = thinking if begins_in_thinking else f"({self._spelled(thinking_tag)} {thinking})?"
        return "\n".join([f"start: {thinking} ({' | '.join(answers)})", *self._rules])

    def _free_text(self) -> str:
        return self._rule(r"/[^{](?s:.*)/") if self._form == "bare json" else "TEXT"

    def _calls(self, *, after_text: bool) -> str:
        if self._form == "harmony":
            return self._one_of_the_tools(_HARMONY_CALL)
        assert self._form
        syntax = SYNTAXES[self._form]
        call = f"{self._one_of_the_tools(syntax.as_json)} {self._spelled(syntax.end or '')}"
        if self._form == "bare json":  # whose templates take one call a turn
            return f"({self._spelled(syntax.start)})? {call}"
        first = self._text_up_to(syntax.start) if after_text else self._spelled(syntax.start)
        further = f"({self._spelled(syntax.separator + syntax.start)} {call}){{0,{_MOST_CALLS - 1}}}"
        return f"{first} {call} {'' if self._options.single_call else further}"

    def _one_of_the_tools(self, pattern: str) -> str:
        before_name, _, rest = pattern.partition("NAME")
        before_arguments, _, after = rest.partition("ARGUMENTS")
        named, is_quoted = self._options.must_call, before_name.endswith('"')
        calls = [
            f"{_literal(json.dumps(each['name'])[1:-1] if is_quoted else each['name'])} "
            f"{self._spelled(before_arguments)} {self._rule(_arguments(each.get('parameters')))}"
            for each in map(function_of, self._options.tools or [])
            if not named or each["name"] in named
        ]
        return self._rule(f"{self._spelled(before_name)} ({' | '.join(calls)}) {self._spelled(after)}")

    def _text_up_to(self, markers: str) -> str:
        """Return the rule for any text that ends with these markers, which the model may also spell out."""
        first, *rest = filter(None, _MARKER.split(markers))
        spelled = self._rule(f"TEXT {_literal(first)}", "[lazy]")
        as_token = "" if (token := self._token_id(first)) is None else f" | TEXT <[{token}]>"
        return f"({spelled}{as_token}) {self._spelled(''.join(rest))}"

    def _spelled(self, text: str) -> str:
        """Return the rule for exactly this text. A marker that is a token has to be named by its id."""
        pieces = [""]
        for piece in _MARKER.split(text):
            if _MARKER.fullmatch(piece) and (token := self._token_id(piece)) is not None:
                pieces += [f"<[{token}]>", ""]
            else:
                pieces[-1] += piece
        return " ".join(piece if at % 2 else _literal(piece) for at, piece in enumerate(pieces) if piece)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _arguments(parameters: Any) -> str:
    """Return the rule for a tool's arguments. If their schema does not compile, any object will do."""
    if parameters is None:
        parameters = {"properties": {}}
    if isinstance(parameters, dict):
        own, required = parameters.get("properties"), parameters.get("required", [])
        with contextlib.suppress(UsageError, TypeError):
            # A small model invents further arguments if it may, so a plain schema allows only those that it lists.
            is_plain = isinstance(own, dict) and parameters.keys() <= _PLAIN_KEYS and set(required) <= own.keys()
            closed = {"additionalProperties": False} if is_plain else {}
            return grammar_for(parameters | closed | {"type": "object"})
    return grammar_for({"type": "object"})
