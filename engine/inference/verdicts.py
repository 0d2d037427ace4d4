"""Remember, for each model, device and driver, how the backends compared with the CPU and which one `auto` uses."""

import contextlib
import hashlib
from pathlib import Path

import msgspec

import engine
from engine.base import paths
from engine.base.errors import TooNewError, UserError
from engine.base.formats import JsonFormat
from engine.models.folder import stamp_of
from engine.providers.devices import Device
from engine.runtimes.store import own_runtime
from engine.shared_types import BackendName

VERDICTS_VERSION = 1


class SpotCheckResult(msgspec.Struct, frozen=True):
    """How one backend's results on a GPU compared with the CPU's."""

    status: str  # as in engine.lab.compare.Comparison
    summary: str


class BackendPick(msgspec.Struct, frozen=True):
    """The backend that a run uses, and the reason in a sentence for the user."""

    name: BackendName
    reason: str
    after_failure: bool = False  # the other backend failed, so a check or a benchmark may overturn this
    is_final: bool = True  # otherwise a check with more time can still decide


class _Verdicts(msgspec.Struct):
    version: int = VERDICTS_VERSION
    verdicts: dict[str, SpotCheckResult] = {}
    backends: dict[str, BackendPick] = {}


_FORMAT = JsonFormat(_Verdicts, VERDICTS_VERSION)
_unsaved: dict[tuple[Path, str], BackendPick] = {}  # so that a failed backend is avoided even if the disk is full


class Pairing:
    """A model's files on one device, driver and runtime. Its methods wait for the disk."""

    def __init__(self, folder: Path, device: Device, runtime: str | None) -> None:
        facts = (stamp_of(folder), device.key, device.driver, runtime or own_runtime().name)
        # The backend `direct` is the app's own code, so what is known of it ends with the app's version.
        self._keys = {"genai": _digest(facts), "direct": _digest((*facts, engine.__version__))}

    def comparison(self, backend: BackendName) -> SpotCheckResult | None:
        return _stored().verdicts.get(self._keys[backend])

    def pick(self) -> BackendPick | None:
        """Return what `auto` means here, or None if that has not been decided."""
        return _unsaved.get((_file(), self._keys["direct"])) or _stored().backends.get(self._keys["direct"])

    def remember_comparison(self, backend: BackendName, result: SpotCheckResult) -> None:
        (stored := _stored()).verdicts[self._keys[backend]] = result
        _save(stored)  # an unsaved comparison only means another check next time

    def remember_pick(self, pick: BackendPick) -> None:
        (stored := _stored()).backends[key := self._keys["direct"]] = pick
        _unsaved.pop((_file(), key), None)
        if not _save(stored):
            _unsaved[_file(), key] = pick

    def forget(self) -> None:
        """Forget all that is known of the backend `direct`, so that `auto` tries it again."""
        stored, key = _stored(), self._keys["direct"]
        for known in stored.verdicts, stored.backends:
            known.pop(key, None)
        _unsaved.pop((_file(), key), None)
        _save(stored)


def read_verdicts() -> dict[str, SpotCheckResult]:
    """Return the stored comparisons. A file from a newer DML Chat raises TooNewError."""
    return _read().verdicts


def _read() -> _Verdicts:
    try:
        return _FORMAT.read(_file())
    except TooNewError:
        raise
    except (UserError, OSError):  # a damaged file costs only another check
        return _Verdicts()


def _stored() -> _Verdicts:
    with contextlib.suppress(TooNewError):
        return _read()
    return _Verdicts()


def _save(stored: _Verdicts) -> bool:
    """Write the file, unless it is a newer release's, and return whether that worked."""
    with contextlib.suppress(TooNewError, OSError):
        _FORMAT.write(_file(), stored)
        return True
    return False


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _file() -> Path:
    return paths.home() / "verdicts.json"
