"""Our own JSON files, each of which carries the number of its format.

A new field with a default needs no new number, because readers pass over fields that they do not know. A change that
an earlier release would misread needs one, and a migration if the earlier files cannot be read as they are.
"""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from engine.base.errors import TooNewError, UserError
from engine.base.files import JSON_LIMIT_BYTES, convert_json, decode_json, read_limited, replacing, write_json
from engine.base.migrations import backup_path

T = TypeVar("T")
Document = dict[str, Any]
Edit = Callable[[Document], object]  # changes a parsed file in place


@dataclass(frozen=True)
class JsonFormat(Generic[T]):
    """Reads a file of this or any earlier format, and never replaces a file of a later one."""

    kind: type[T]
    version: int
    migrations: Mapping[int, Edit] = field(default_factory=dict)  # each under the format that it leads to
    limit_bytes: int = JSON_LIMIT_BYTES

    def read(self, path: Path, edit: Edit | None = None) -> T:
        """Read a file, migrating it in memory. `edit` may change it before it is checked against its type."""
        return self.parse(self._bytes_of(path), path, edit)

    def parse(self, data: bytes, name: object, edit: Edit | None = None) -> T:
        """Do what `read` does, for bytes. `name` is what an error calls them."""
        document = decode_json(data, name, whole_characters=True)
        found = self._version_of(document, name)
        for number in sorted(number for number in self.migrations if number > found):
            self.migrations[number](document)
            document["version"] = number
        if edit and isinstance(document, dict):
            edit(document)
        return convert_json(document, self.kind, name)

    def write(self, path: Path, value: T | Document) -> None:
        """Replace a file. One that a migration has to change is backed up first, and a newer one raises TooNewError."""
        data, document = b"", None
        with contextlib.suppress(FileNotFoundError, UserError):  # a file that cannot be parsed has no format
            document = decode_json(data := self._bytes_of(path), path)
        found = self._version_of(document, path)
        if any(number > found for number in self.migrations):
            with replacing(backup_path(path, found)) as scratch:
                scratch.write_bytes(data)
        write_json(path, value)

    def _bytes_of(self, path: Path) -> bytes:
        with path.open("rb") as stream:
            return read_limited(stream, self.limit_bytes, path)

    def _version_of(self, document: Any, name: object) -> int:
        """Return a document's format, or raise TooNewError. One without a number counts as the present format."""
        found = document.get("version") if isinstance(document, dict) else None
        if not isinstance(found, int):
            return self.version
        if found > self.version:
            raise TooNewError(name, found, self.version)
        return found
