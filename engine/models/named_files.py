"""List the files that a genai_config.json names, in any of the model's parts.

A model can have many graphs besides its decoder: the stages of a pipeline, and parts for vision, speech or embeddings.
Releases of the runtime keep adding parts, so the files are recognised by their keys, wherever those stand.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from engine.models.allowed_options import OPTION_SECTIONS

_NAMES_A_PLACE = re.compile(r"(filename|_file|_path|_dir|_folder)s?$")


@dataclass(frozen=True)
class NamedFile:
    """A file or a folder that the configuration names, with the keys that lead to that name."""

    keys: tuple[str, ...]
    name: str

    @property
    def is_needed(self) -> bool:
        """Whether the runtime reads it as a file, so that it has to be there."""
        return self.keys[-1].endswith("filename") or self.keys[-1] == "data_file"

    @property
    def is_graph(self) -> bool:
        key = self.keys[-1]
        is_lora = key == "adapter_filename" and self.keys[:-1] in (("model", "vision"), ("model", "speech"))
        return key.endswith("filename") and key != "config_filename" and not is_lora


def named_files(config: dict[str, Any]) -> list[NamedFile]:
    """Return every file and folder that a parsed genai_config.json names outside its sections of options."""
    return list(_named(config, ()))


def _named(value: object, keys: tuple[str, ...]) -> Iterator[NamedFile]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in OPTION_SECTIONS:
                yield from _named(item, (*keys, key))
    elif isinstance(value, list):
        for item in value:
            yield from _named(item, keys)
    elif isinstance(value, str) and value and _NAMES_A_PLACE.search(keys[-1]):
        yield NamedFile(keys, value)
