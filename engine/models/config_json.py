"""Parse genai_config.json as GenAI does, so that the check sees every option that the runtime would.

Where a key is repeated, Python's parser keeps only the last value. GenAI's merges the objects and joins the lists.
"""

import json
from typing import Any

from engine.base.errors import UserError
from engine.base.files import decode_json

_DEEPEST = 32  # real files have fewer than ten levels, and the check goes through them recursively


def parse_config(data: bytes, name: object) -> tuple[Any, bool]:
    """Return the parsed file and whether it repeats a key, or raise a UserError that calls it `name`."""
    repeats_keys = False

    def merged(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal repeats_keys
        result = _merge({}, pairs)
        repeats_keys |= len(result) < len(pairs)
        return result

    decode_json(data, name, whole_characters=True)  # for its error, which says where the file is wrong
    try:
        document = json.loads(data, object_pairs_hook=merged)
        level = [document]
        for _ in range(_DEEPEST):
            level = [item for value in level for item in _children(value)]
        if level:
            raise RecursionError
    except RecursionError:
        raise UserError(f"{name} is nested more than {_DEEPEST} levels deep. Get a fresh copy.") from None
    return document, repeats_keys


def _merge(into: dict[str, Any], pairs: Any) -> dict[str, Any]:
    for key, value in pairs:
        earlier = into.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            _merge(earlier, value.items())
        elif isinstance(earlier, list) and isinstance(value, list):
            earlier += value
        else:
            into[key] = value
    return into


def _children(value: object) -> list[object]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
