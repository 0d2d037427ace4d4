"""Turn a JSON schema into the grammar that constrains a reply, or say why it cannot be used."""

import functools
import json
from pathlib import Path
from typing import Any

from engine.base.errors import UsageError, UserError
from engine.base.files import read_json
from engine.base.units import format_bytes

SCHEMA_LIMIT_BYTES = 2**18
_LARGEST_INTEGER = 2**53 - 1  # which every JSON parser reads exactly
_OPEN_INTEGER_KEYS = {"type", "title", "description", "default", "examples", "minimum", "maximum"}
# These override whatever the schema asks of llguidance. With free whitespace, a model can go on in it without end.
_STRICT: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": False,
    "coerce_one_of": False,
}


def read_schema(path: Path) -> dict[str, Any]:
    """Read a schema file, or raise a UsageError if it is not one that a reply can be held to."""
    try:
        schema = read_json(path, dict[str, Any])
    except UserError as error:
        raise UsageError(str(error)) from error
    grammar_for(schema)
    return schema


def grammar_for(schema: dict[str, Any]) -> str:
    """Return a schema as a rule of llguidance's grammars. Raise a UsageError if it could not enforce all of it."""
    text = json.dumps({key: value for key, value in schema.items() if key != "x-guidance"})
    if len(text) > SCHEMA_LIMIT_BYTES:
        raise UsageError(f"The JSON schema is larger than the limit of {format_bytes(SCHEMA_LIMIT_BYTES)}. Shorten it.")
    rule, problem = _compiled(text)
    if problem:
        raise UsageError(f"The JSON schema is not supported: {problem}. Change that part of it, and try again.")
    return rule


@functools.lru_cache(maxsize=256)  # an agent sends the same dozens of tools with each request
def _compiled(schema: str) -> tuple[str, str | None]:
    from llguidance import LLMatcher  # most replies have no schema

    try:
        text = json.dumps(_with_finite_integers(json.loads(schema)) | {"x-guidance": _STRICT})
        _, problems = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_json_schema(text))
    except (ValueError, RecursionError) as error:
        text, problems = "", [str(error)]
    return f"%json {text}", " ".join(problems[0].split())[:300].rstrip(".") if problems else None


def _with_finite_integers(part: Any) -> Any:
    """Give each plain integer the bounds that it lacks, because a small model can go on in zeros without end."""
    if isinstance(part, list):
        return [_with_finite_integers(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("type") == "integer" and part.keys() <= _OPEN_INTEGER_KEYS:
        return {"minimum": -_LARGEST_INTEGER, "maximum": _LARGEST_INTEGER} | part
    return {key: value if key in ("const", "enum") else _with_finite_integers(value) for key, value in part.items()}
