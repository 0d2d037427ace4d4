"""The collections: which folders stay indexed, and under which names. Its methods wait for the disk."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from engine.base.errors import UsageError, UserError
from engine.base.files import lock_for
from engine.base.formats import JsonFormat
from engine.chats.records import clean_title, new_id

COLLECTIONS_VERSION = 1


class Collection(msgspec.Struct, frozen=True):
    name: str
    folder: str
    id: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,64}\Z")]  # which names its index


class _Saved(msgspec.Struct, kw_only=True):
    version: int = COLLECTIONS_VERSION
    collections: list[Collection] = []


_FORMAT = JsonFormat(_Saved, COLLECTIONS_VERSION)


class Collections:
    def __init__(self, home: Path) -> None:
        self._path, self._indexes = home / "collections.json", home / "collections"

    def all(self) -> list[Collection]:
        return _FORMAT.read(self._path).collections if self._path.exists() else []

    def find(self, name: str) -> Collection:
        if found := next((each for each in self.all() if each.name.casefold() == name.casefold()), None):
            return found
        raise UserError(f"There is no collection named {name!r}. See 'dmlchat collections list'.")

    def index_path(self, collection: Collection) -> Path:
        return self._indexes / f"{collection.id}.sqlite"

    def add(self, folder: Path, name: str | None = None) -> Collection:
        """Record a folder as a collection, or return the one that it is already. This reads none of its files."""
        place = str(folder.resolve())
        if name is not None and not clean_title(name):
            raise UsageError("A collection needs a name. Give it one.")
        if (place + (name or "")).encode(errors="replace").decode() != place + (name or ""):
            raise UserError(f"The name of {place!a} is not valid Unicode. Rename it.")
        with self._changing() as saved:
            taken = {each.name.casefold(): each for each in saved}
            if name is None:
                if same := next((each for each in saved if each.folder == place), None):
                    return same
                stem = clean_title(Path(place).name) or "Documents"
                names = [stem, *(f"{stem} {number}" for number in range(2, len(saved) + 2))]
                name = next(each for each in names if each.casefold() not in taken)
            if (other := taken.get(clean_title(name).casefold())) and other.folder != place:
                raise UserError(f"{other.name} is already the collection of {other.folder}. Choose another name.")
            saved += [] if other else [Collection(clean_title(name), place, new_id())]
            return other or saved[-1]

    def remove(self, collection: Collection) -> None:
        with self._changing() as saved:
            saved[:] = [each for each in saved if each != collection]

    @contextlib.contextmanager
    def _changing(self) -> Iterator[list[Collection]]:
        with lock_for(self._path):
            yield (saved := self.all())
            _FORMAT.write(self._path, _Saved(collections=saved))
