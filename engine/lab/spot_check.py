"""Check that a GPU computes what the CPU does, with a short comparison that chat runs by itself.

The verdict is stored, so the check runs only once for each model, GPU, driver and runtime.
"""

import contextlib
import hashlib
from pathlib import Path

import msgspec

from engine.base import paths
from engine.base.background import off_loop
from engine.base.errors import TooNewError, UserError
from engine.base.formats import JsonFormat
from engine.inference.plan import Choice
from engine.inference.preflight import Preflight
from engine.lab.compare import compare_with_cpu
from engine.lab.job import Job
from engine.models.folder import stamp_of
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.table import provider_of
from engine.runtimes.store import own_runtime

VERDICTS_VERSION = 1
STEPS = 8
_CONTEXT = 256
_FP32_GROWTH = 3  # the CPU's copy holds the fp16 weights and their fp32 form
_SPARE_SHARE = 0.2


class SpotCheckResult(msgspec.Struct, frozen=True):
    status: str  # as in engine.lab.compare.Comparison
    summary: str


class _Verdicts(msgspec.Struct):
    version: int = VERDICTS_VERSION
    verdicts: dict[str, SpotCheckResult] = {}


_FORMAT = JsonFormat(_Verdicts, VERDICTS_VERSION)


class SpotCheck:
    """The check for one choice of model and GPU."""

    def __init__(self, library: Library, devices: DeviceList, choice: Choice) -> None:
        self._library, self._devices, self._choice = library, devices, choice
        self._device = devices.resolve(choice.device)
        self._path = library.find(choice.model).path_for(self._device.layout)
        pairing = (stamp_of(self._path), self._device.key, self._device.driver, choice.runtime or own_runtime().name)
        self._key = hashlib.sha256(repr(pairing).encode()).hexdigest()[:24]

    def known(self) -> SpotCheckResult | None:
        """Return the stored verdict of an earlier check, or None if there is none."""
        with contextlib.suppress(TooNewError):
            return read_verdicts().get(self._key)
        return None

    async def run(self) -> SpotCheckResult:
        """Run the comparison and store its verdict. Raise a UserError if a second copy of the model would not fit."""
        estimate = (await Preflight().check(self._path, self._device, _CONTEXT)).estimate
        needs = {self._device: 1, self._devices.cpu: _FP32_GROWTH}
        for device, copies in needs.items():
            # A GPU's budget does not show what another process holds, so the copy in chat's worker is counted too.
            wanted = estimate and estimate.total_bytes * (copies + device.is_gpu)
            if not wanted or wanted > (
                await off_loop(provider_of(device).budget_bytes, device, None) or device.memory_bytes
            ) * (1 - _SPARE_SHARE):
                raise UserError(f"{device.name} has too little free memory for a second copy of the model.")
        with Job(self._library, self._devices, lambda _: None) as job:
            comparison = await compare_with_cpu(job, self._choice, steps=STEPS, find_node=False)
        verdict = SpotCheckResult(comparison.status, comparison.agreed if comparison.tokens else str(comparison.error))
        with contextlib.suppress(TooNewError, OSError):  # an unsaved verdict only means another check next time
            await off_loop(lambda: _FORMAT.write(_file(), _Verdicts(verdicts=read_verdicts() | {self._key: verdict})))
        return verdict


def read_verdicts() -> dict[str, SpotCheckResult]:
    """Return the stored verdicts. A damaged file counts as empty, since that costs only another check.

    A file from a newer DML Chat raises TooNewError, so that it is never overwritten.
    """
    try:
        return _FORMAT.read(_file()).verdicts
    except TooNewError:
        raise
    except (UserError, FileNotFoundError):
        return {}


def _file() -> Path:
    return paths.home() / "verdicts.json"
