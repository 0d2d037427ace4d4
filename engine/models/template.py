"""Find a model's chat template."""

from pathlib import Path
from typing import Any

from engine.base.files import JSON_LIMIT_BYTES, read_json, read_text


def read_template(folder: Path) -> str | None:
    """Return the source of the chat template in a model's folder, or None if it has none."""
    config = folder / "tokenizer_config.json"
    needs_config = config.is_file() and not (folder / "chat_template.jinja").is_file()
    return template_source(folder, read_json(config, dict[str, Any]) if needs_config else {})


def template_source(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    """Return the Jinja source of a model's chat template, or None if it has none.

    A chat_template.jinja file wins over `tokenizer_config`, which holds either one template or a list of named ones.
    """
    path = folder / "chat_template.jinja"
    if path.is_file():
        with path.open("rb") as stream:
            return read_text(stream, JSON_LIMIT_BYTES, path) or None
    source = tokenizer_config.get("chat_template")
    if isinstance(source, list):
        source = next((t.get("template") for t in source if isinstance(t, dict) and t.get("name") == "default"), None)
    return source if isinstance(source, str) and source else None
