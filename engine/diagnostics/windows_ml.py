"""List the NPUs and the vendors' providers of Windows ML, for `doctor`. DML Chat can use none of them yet."""

import sys

from engine.base import paths
from engine.base.background import off_loop
from engine.diagnostics.records import Row
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.providers.devices import Device
from engine.runtimes.store import WINML_NAME, RuntimeStore
from engine.worker import protocol

if sys.platform == "win32":
    from engine.windows.dxgi import npus

SECTION = "Windows ML"
_NOT_YET = "DML Chat cannot use it yet, because it needs a model that was made for it."
_STATES = {"Ready": "installed", "NotReady": "installed, but not yet set up", "NotPresent": "can be downloaded"}
_BY_GPU_VENDOR = {"10de": "NvTensorRtRtx", "8086": "OpenVINO", "1002": "MIGraphX", "4d4f4351": "QNN"}


async def windows_ml_rows(devices: list[Device]) -> list[Row]:
    """Return the rows for the version matrix. There are none on other systems."""
    rows: list[Row] = []
    if sys.platform == "win32":
        rows = [Row(SECTION, "NPU", name, "unknown", _NOT_YET) for name in await off_loop(npus)]
        rows = [*(rows or [Row(SECTION, "NPU", "none listed", "unknown")]), *await _provider_rows(devices)]
    return rows


async def _provider_rows(devices: list[Device]) -> list[Row]:
    """Ask the catalog, which comes with the Windows ML runtime. Without that, go by the GPUs' vendors."""
    runtime = await off_loop(RuntimeStore(paths.runtimes()).get, WINML_NAME)
    why = f"The list needs Windows ML's runtime: choose it in the settings, or run 'dmlchat runtimes add {WINML_NAME}'."
    if runtime:
        worker = WorkerClient(lambda _: None, runtime)
        try:
            offered = (await worker.request(protocol.QueryMachine([], catalog=True), protocol.MachineQueried)).providers
            rows = [
                Row(SECTION, name, _STATES.get(state, state), "unknown", _NOT_YET)
                for name, state in (offered or {}).items()
            ]
            return rows or [
                Row(SECTION, "Providers", "none offered", "unknown", "They need Windows 11 24H2, and recent hardware.")
            ]
        except WorkerError as error:
            why = f"Windows ML's list could not be read: {error.exit or error}"
        finally:
            worker.kill()
            await worker.wait_for_exit()
    vendors = (device.key.split(":")[1] for device in devices if device.usable and device.key.startswith("pci:"))
    likely = dict.fromkeys(filter(None, map(_BY_GPU_VENDOR.get, vendors)))
    return [
        Row(SECTION, "Providers", "not listed", "unknown", why),
        *(Row(SECTION, name, "may be offered for your GPU", "unknown", _NOT_YET) for name in likely),
    ]
