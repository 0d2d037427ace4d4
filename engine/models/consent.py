"""Record that the user has agreed to run the native code that comes with a model.

Consent is kept in the app's data folder, where no model, Case, chat or report can put it. It holds for one model
folder, and only while its genai_config.json and its libraries have the hashes that the user agreed to.
"""

import contextlib
import functools
import hashlib
import os
import re
from pathlib import Path

import msgspec

from engine.base import paths
from engine.base.errors import UserError
from engine.base.formats import JsonFormat
from engine.models.confinement import shown, way_out
from engine.models.folder import CONFIG_NAME, GenaiFolder, file_stamp, sha256

ALLOW_CODE = "allow-code"  # among a Finding's actions, it says that the user's consent would let the model load
_LIBRARY_NAME = re.compile(r"\.(dll|dylib|so(\.\d+)*)$", re.IGNORECASE)


class NativeCode(msgspec.Struct, frozen=True, kw_only=True):
    """The native code in a model's folder. The record of the user's consent is a copy of this."""

    version: int = 1
    folder: str
    config_sha256: str
    libraries: dict[str, str]  # the SHA-256 of each library in the folder, since one can load another

    @property
    def question(self) -> str:
        """What to ask the user before calling `allow_code`."""
        listed = "".join(f"  {shown(name)} (SHA-256 {digest})\n" for name, digest in self.libraries.items())
        return (
            f"The model in {self.folder} comes with native code:\n\n{listed}\n"
            "That code can do anything that you can on this computer, such as read, change or send your files. "
            "Allow it only if you trust whoever published the model."
        )


_FORMAT = JsonFormat(NativeCode, 1)


def native_code(folder: GenaiFolder) -> NativeCode | None:
    """Return the code that a model would make the runtime load, or None if it names no library.

    Raises a UserError for a library that is not in the model's folder, because consent could not be tied to its hash.
    """
    if not (named := folder.vetted.libraries):
        return None
    for name in named:
        if problem := way_out(folder.path, name) or (not (folder.path / name).is_file() and "is not in its folder"):
            raise UserError(f"{folder.path / CONFIG_NAME} names the library {shown(name)}, which {problem}.")
    beside = (file for file in folder.path.rglob("*") if _LIBRARY_NAME.search(file.name) and file.is_file())
    files = dict.fromkeys([*(folder.path / name for name in named), *sorted(beside)])
    return NativeCode(
        folder=str(folder.path.resolve()),
        config_sha256=folder.config_sha256,
        libraries={file.relative_to(folder.path).as_posix(): _sha256(file, file_stamp(file)) for file in files},
    )


def consent_for(folder: Path) -> NativeCode | None:
    """Return the code that the user allowed for a model folder, which may have changed since."""
    with contextlib.suppress(UserError, OSError):  # a record that cannot be read allows nothing
        return _FORMAT.read(_record_of(folder))
    return None


def allow_code(code: NativeCode) -> None:
    """Record the user's consent. Call it only after the user has read `code.question` and agreed."""
    _FORMAT.write(_record_of(Path(code.folder)), code)


def withdraw_consent(folder: Path) -> bool:
    """Withdraw the consent for a model folder, and return whether there was any."""
    try:
        _record_of(folder).unlink()
    except FileNotFoundError:
        return False
    return True


def _record_of(folder: Path) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.normcase(folder.resolve()))).hexdigest()[:32]
    return paths.home() / "allowed-code" / f"{name}.json"


@functools.lru_cache(maxsize=256)
def _sha256(path: Path, _stamp: object) -> str:
    return sha256(path)
