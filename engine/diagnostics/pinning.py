"""Record in a Case exactly which model files and which runtime it runs on, so that it can be repeated elsewhere."""

import contextlib
from pathlib import Path

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import Case
from engine.models.folder import sha256
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.runtimes.store import is_current, is_own, own_runtime


async def pin(case: Case, library: Library, devices: DeviceList) -> Case:
    """Return the Case with its model's file hashes and its runtime's version filled in. The options are unchanged.

    If its model or its device is not on this computer, only the runtime is filled in.
    """
    if case.graph:
        with contextlib.suppress(OSError):
            path = Path(case.model.name)
            case = replace(case, model=replace(case.model, files={path.name: await off_loop(sha256, path)}))
        return replace(case, runtime=own_runtime().bare_name) if is_own(case.runtime) else case
    with contextlib.suppress(UserError, OSError):
        device = devices.resolve(case.device, plugins=is_current(case.runtime))
        model = library.find(case.model.name)
        reference = await off_loop(model.reference, device.layout)
        case = replace(case, model=reference, device=device.id if case.device == device.key else case.device)
    return replace(case, runtime=own_runtime().name) if is_own(case.runtime) else case
