"""Find the tool calls in a reply, in each model's own format. engine.models.abilities says which format a model has.

A call is data: its arguments are parsed as literals, and nothing in it is ever run.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from engine.models.abilities import ToolFormat
from engine.prompt.thinking import without_start_of

Call = tuple[str, dict[str, Any]]
Tools = list[dict[str, Any]]
_NOT_A_CALL = (ValueError, SyntaxError, TypeError, LookupError, AttributeError, RecursionError, MemoryError)
_GEMMA_QUOTE = '<|"|>'
_IS_JSON = re.compile(r'\s*(\[?\s*\{|[\w.:-]+(\[ARGS\])?\{")')
_HARMONY_CALL = re.compile(r"to=functions\.([\w.-]+)[^{}]{0,100}?<\|message\|>")


class Syntax(NamedTuple):
    """The markers around a call, and how to read what is between them. Without `end`, a call lasts to the next one."""

    start: str
    end: str | None
    parse: Callable[[str, Tools], list[Call]]
    inner_markers: tuple[str, ...] = ()
    # How a call is written under a grammar, which can hold only JSON to a schema. Every parser takes that too.
    as_json: str = '\n{"name": "NAME", "arguments": ARGUMENTS}\n'
    separator: str = ""  # between two such calls


def function_of(tool: dict[str, Any]) -> Any:
    """Return the name, description and parameters of a tool, which may or may not be wrapped as OpenAI's are."""
    return tool.get("function", tool)


def _loads(text: str) -> Any:
    def refuse(name: str) -> None:
        raise ValueError(name)

    return json.loads(text, strict=False, parse_constant=refuse)


def _json(body: str, _: Tools) -> list[Call]:
    found = _loads(body)
    calls = [
        (each["name"], each.get("arguments", each.get("parameters", {})))
        for each in (found if isinstance(found, list) else [found])
    ]
    return [(name, _loads(given) if isinstance(given, str) else given) for name, given in calls]


def _mistral(body: str, tools: Tools) -> list[Call]:
    name, has_marker, arguments = body.partition("[ARGS]")
    return [(name.partition("[CALL_ID]")[0].strip(), _loads(arguments))] if has_marker else _json(body, tools)


def _xml(body: str, tools: Tools) -> list[Call]:
    """Every value is written as bare text, so only the tool's own schema says which are strings."""
    if _IS_JSON.match(body):
        return _json(body, tools)
    head, *parameters = body.split("<parameter=")
    name = head.partition("<function=")[2].partition(">")[0].strip()
    schema = next((each.get("parameters") for each in map(function_of, tools) if each.get("name") == name), None)
    arguments: dict[str, Any] = {}
    for key, _, text in (each.partition("</parameter>")[0].partition(">") for each in parameters):
        arguments[key] = text = text.removeprefix("\n").removesuffix("\n")
        if not _takes(text, _within(schema, "properties", key)):
            with contextlib.suppress(*_NOT_A_CALL):
                arguments[key] = _literal(ast.parse(text.strip(), mode="eval").body)
    return [(name, arguments)]


def _takes(text: str, schema: Any) -> bool:
    """Return whether a parameter's schema takes this text as a string. An optional one is usually an `anyOf`."""

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := _within(schema, key), list) else [value] if value else []

    kinds = [each for each in listed("anyOf") if _within(each, "type") != "null"]
    if len(kinds) == 1 and text not in ("null", "None"):
        return _takes(text, kinds[0])
    return "string" in listed("type") or text in listed("enum")


def _within(schema: Any, *keys: str) -> Any:
    """Follow keys into a schema, any part of which may be missing or a bare `true`."""
    for key in keys:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema


def _python(body: str, tools: Tools) -> list[Call]:
    if _IS_JSON.match(body):
        return _json(body, tools)
    tree = ast.parse(body.strip(), mode="eval").body
    return [_python_call(each) for each in (tree.elts if isinstance(tree, ast.List) else [tree])]


def _python_call(node: Any) -> Call:
    has_dash = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)  # Python reads a-b() as a subtraction
    call: Any = node.right if has_dash else node
    if call.args or None in [each.arg for each in call.keywords]:
        raise ValueError("an argument has no name")
    start = f"{ast.unparse(node.left)}-".replace(" ", "") if has_dash else ""
    return start + ast.unparse(call.func), {each.arg: _literal(each.value) for each in call.keywords}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


def _literal(node: ast.expr) -> Any:
    """Return a literal that is written as in Python or as in JSON."""
    return json.loads(json.dumps(ast.literal_eval(_JsonWords().visit(node)), allow_nan=False))


def _gemma(body: str, _: Tools) -> list[Call]:
    """This is JSON with bare keys, and with strings between markers that need no escapes."""
    name, brace, rest = body.strip().removeprefix("call:").partition("{")
    with contextlib.suppress(ValueError):
        return [(name.strip(), _loads(brace + rest))]
    pieces = (brace + rest).split(_GEMMA_QUOTE)
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (re.sub(r"([{,]\s*)([^\s{}\[\],:\"]+)\s*:", r'\1"\2":', piece) for piece in pieces[::2])
    return [(name.strip(), _loads("".join(pieces)))]


_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
SYNTAXES: dict[ToolFormat, Syntax] = {
    "json": Syntax("<tool_call>", "</tool_call>", _json, separator="\n"),
    "json list": Syntax("<|tool_call|>", "<|/tool_call|>", _json, as_json=f"[{_OBJECT}]"),
    # The marker is optional if the call is the whole reply.
    "bare json": Syntax("<|python_tag|>", None, _json, as_json='{"name": "NAME", "parameters": ARGUMENTS}'),
    "xml": Syntax("<tool_call>", "</tool_call>", _xml, separator="\n"),
    "python": Syntax("<|tool_call_start|>", "<|tool_call_end|>", _python, as_json=f"[{_OBJECT}]"),
    "gemma": Syntax("<|tool_call>", "<tool_call|>", _gemma, (_GEMMA_QUOTE,), "call:NAMEARGUMENTS"),
    "mistral": Syntax("[TOOL_CALLS]", None, _mistral, ("[ARGS]", "[CALL_ID]"), "NAME[ARGS]ARGUMENTS"),
}


def marker_tokens(form: ToolFormat | None) -> list[str]:
    """Return the markers that have to stay in a reply's text, even if they are control tokens."""
    syntax = SYNTAXES.get(form) if form else None
    return [syntax.start, *filter(None, [syntax.end]), *syntax.inner_markers] if syntax else []


def split_calls(answer: str, form: ToolFormat, tools: Tools, *, is_growing: bool) -> tuple[str, list[Call]]:
    """Return an answer without its calls, and the calls. What only looks like a call stays in the answer.

    While it `is_growing`, whatever may yet become a call is in neither.
    """
    syntax, kept, calls = SYNTAXES[form], list[str](), list[Call]()
    is_bare = form == "bare json" and answer.lstrip().startswith("{")
    before, marker, rest = ("", "{", answer) if is_bare else answer.partition(syntax.start)
    while marker:
        kept.append(before)
        body, found, rest = _to_the_end(rest, syntax)
        if is_growing and not found:
            return "".join(kept).rstrip(), calls
        calls += (parsed := _parsed(syntax, body, tools, must_be_known=is_bare))
        kept.append("" if parsed else syntax.start * (not is_bare) + body + (found if syntax.end else ""))
        before, marker, rest = (rest if syntax.end else found + rest).partition(syntax.start)
        is_bare = False
    text = "".join(kept) + (without_start_of(before, syntax.start) if is_growing else before)
    return text.rstrip() if is_growing or calls else text, calls


def split_harmony_calls(reply: str, *, is_growing: bool) -> tuple[str, list[Call]]:
    """Return gpt-oss's reply without its call, and the call. That is its last message, which names a recipient."""
    if not (match := _HARMONY_CALL.search(reply)):
        return reply, []
    calls: list[Call] = []
    if not is_growing:
        syntax = Syntax("", None, lambda body, _: [(match[1], _loads(body))])
        calls = _parsed(syntax, reply[match.end() :].removesuffix("<|call|>"), [])
    return reply[: match.start()] if is_growing or calls else reply, calls


def _to_the_end(rest: str, syntax: Syntax) -> tuple[str, str, str]:
    """Cut at the marker that ends a call. One inside a JSON string does not, which shows by an open quotation."""
    end = syntax.end or syntax.start
    body, found, after = rest.partition(end)
    while found and _IS_JSON.match(body) and re.sub(r"\\.", "", body).count('"') % 2:
        more, found, after = after.partition(end)
        body += end + more
    return body, found, after


def _parsed(syntax: Syntax, body: str, tools: Tools, *, must_be_known: bool = False) -> list[Call]:
    with contextlib.suppress(*_NOT_A_CALL):
        calls, known = syntax.parse(body, tools), [function_of(tool).get("name") for tool in tools]
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # which refuses half of a surrogate pair
        if all(name and isinstance(name, str) and isinstance(given, dict) for name, given in calls):
            return [] if must_be_known and any(name not in known for name, _ in calls) else calls
    return []
