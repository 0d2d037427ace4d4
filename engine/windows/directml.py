"""Find out which GPU the runtime hands to DirectML, and switch the debug layers on for it.

The runtime's API says "DirectML" without naming a GPU, and its release builds never ask for a debug layer. But it finds
DMLCreateDevice1 with GetProcAddress, so we answer that one look-up with a wrapper. The wrapper receives the Direct3D
device that will do the work, and can add the debug flag.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import contextlib
import functools
from collections.abc import Callable
from ctypes import WINFUNCTYPE, addressof, byref, c_uint32, c_uint64, c_void_p, c_wchar_p, string_at
from pathlib import Path
from typing import TYPE_CHECKING

from engine.windows import d3d12, dxgi, hooks, modules
from engine.windows.com import Interface, failed, guid

if TYPE_CHECKING:
    from engine.shared_types import Severity

OnLayers = Callable[[dict[str, bool]], None]
AGILITY_REFUSED = "agility-sdk"
_SDK_CONFIGURATION1, _CREATE_DEVICE_FACTORY = guid("8aaf9303-ad25-48b9-9a57-d9c37e009d9f"), 4
_GET_REMOVED_REASON, _GET_ADAPTER_LUID = 37, 43  # ID3D12Device
_DEBUG_FLAG = 0x1
_E_NOINTERFACE = 0x80004002
_DIRECTML_MESSAGE_ID = 1  # DirectML's layer writes into Direct3D's queue as "a string from the application"
_SEVERITIES: tuple[Severity, ...] = ("error", "error", "warning", "info", "verbose")

_GetProcAddress = WINFUNCTYPE(c_void_p, c_void_p, c_void_p)
_GetInterface = WINFUNCTYPE(c_uint32, c_void_p, c_void_p, c_void_p)
_CreateDeviceFactory = WINFUNCTYPE(c_uint32, c_void_p, c_uint32, c_void_p, c_void_p, c_void_p)
_LoadLibrary = WINFUNCTYPE(c_void_p, c_wchar_p)
_LoadLibraryEx = WINFUNCTYPE(c_void_p, c_wchar_p, c_void_p, c_uint32)
_CreateDevice1 = WINFUNCTYPE(c_uint32, c_void_p, c_uint32, c_uint32, c_void_p, c_void_p)


class DeviceWatch:
    """Intercepts the runtime's Direct3D device, and reads its state, memory use and debug messages.

    Create it after importing the runtime and before loading a model. `luid` identifies the GPU, and stays None until
    the runtime has been seen to create a DirectML device.
    """

    def __init__(self, library: str, on_layers: OnLayers | None, spare_layer: str | None = None) -> None:
        """Watch the runtime's DLL `library`.

        If `on_layers` is given, every debug layer is requested, and it is called with which of them came on.
        `spare_layer` is the path of a DirectML.Debug.dll, for a DirectML that has none.
        """
        self.luid: int | None = None
        self._on_layers, self._spare_layer = on_layers, spare_layer
        self._device: Interface | None = None
        self._adapter: Interface | None = None
        self._queue: Interface | None = None
        self._has_dred = False
        if on_layers:
            self._enable_direct3d_diagnostics(library, on_layers)
        slot = hooks.import_slot(library, b"GetProcAddress")
        if slot is None:
            return
        look_up = _GetProcAddress(slot.value or 0)

        def get_proc_address(module: int, name: int) -> int | None:
            address: int | None = look_up(module, name)
            # GenAI asks by name and ONNX Runtime by ordinal, so the address tells which function is meant.
            if address and address == look_up(module, b"DMLCreateDevice1"):
                return self._wrap(address)
            return address

        hooks.redirect(slot, _GetProcAddress(get_proc_address))

    def removed_reason(self) -> int:
        """Return the HRESULT that says why the device was lost, or 0 if it was not."""
        return self._device.call(_GET_REMOVED_REASON) if self._device else 0

    def video_memory(self) -> tuple[int, int] | None:
        """Return this process's video memory use and its budget, in bytes, or None if they are unknown."""
        return dxgi.video_memory(self._adapter) if self._adapter else None

    def take_messages(self) -> list[tuple[str, Severity, str]]:
        """Return the source, severity and text of each debug-layer message since the last call.

        Poll this between calls to the runtime. A Python callback on a driver's thread could deadlock on the GIL.
        """
        return [
            (
                "dml-layer" if number == _DIRECTML_MESSAGE_ID else "d3d12-layer",
                _SEVERITIES[severity],
                f"#{number} {text}",
            )
            for severity, number, text in (d3d12.take_messages(self._queue) if self._queue else [])
        ]

    def read_dred(self) -> list[str]:
        """Return what the GPU was doing when the device was lost. The list is empty if it was not, or DRED is off."""
        return list(d3d12.read_dred(self._device)) if self._device and self._has_dred and self.removed_reason() else []

    def _wrap(self, address: int) -> int:
        """Return the address of a wrapper for DMLCreateDevice1, whose own address is given."""
        create, spare, self._spare_layer = _CreateDevice1(address), self._spare_layer, None
        if spare:
            _lend_debug_layer(spare)

        def create_device(device: int, flags: int, level: int, iid: int, out: int) -> int:
            self._adopt(Interface.borrow(device))
            if self._on_layers:
                has_layer = not failed(status := create(device, flags | _DEBUG_FLAG, level, iid, out))
                self._on_layers({"dml-layer": has_layer, "d3d12-layer": bool(self._queue), "dred": self._has_dred})
                if has_layer:
                    return int(status)
            return int(create(device, flags, level, iid, out))

        return hooks.address_of(_CreateDevice1(create_device))

    def _adopt(self, device: Interface) -> None:
        for earlier in filter(None, (self._device, self._adapter, self._queue)):
            earlier.release()
        luid = c_uint64()
        device.call(_GET_ADAPTER_LUID, byref(luid))
        self._device, self.luid = device, luid.value
        with contextlib.closing(dxgi.Factory()) as factory:
            self._adapter = factory.open(luid.value)
        self._queue = d3d12.info_queue(device) if self._on_layers else None

    def _enable_direct3d_diagnostics(self, library: str, on_layers: OnLayers) -> None:
        """Switch on Direct3D's debug layer and DRED where they are available.

        GenAI creates its device through an Agility SDK factory, which the process-wide settings do not reach. DRED is
        set on that factory too. But the wheel lacks the SDK's debug layer, so if Windows' own is installed, GenAI is
        refused the factory, and falls back to Windows' own Direct3D.
        """
        has_layer, self._has_dred = d3d12.enable_debug_layer(), d3d12.enable_dred()
        if (slot := hooks.import_slot(library, b"D3D12GetInterface")) is None:
            return
        get, watched = _GetInterface(slot.value or 0), set[int]()

        def get_interface(kind: int, iid: int, out: int) -> int:
            if has_layer:
                on_layers({AGILITY_REFUSED: True})
                return _E_NOINTERFACE
            status = int(get(kind, iid, out))
            if not failed(status) and out and string_at(iid, 16) == _SDK_CONFIGURATION1:
                method = Interface(c_void_p.from_address(out).value or 0).slot(_CREATE_DEVICE_FACTORY)
                if addressof(method) not in watched:
                    watched.add(addressof(method))
                    hooks.redirect(method, self._with_dred(_CreateDeviceFactory(method.value or 0)))
            return status

        hooks.redirect(slot, _GetInterface(get_interface))

    def _with_dred(self, create: Callable[..., int]) -> object:
        def create_factory(configuration: int, version: int, path: int, iid: int, out: int) -> int:
            if not failed(status := create(configuration, version, path, iid, out)) and out:
                self._has_dred = d3d12.enable_dred_in(Interface(c_void_p.from_address(out).value or 0))
            return status

        return _CreateDeviceFactory(create_factory)


def _lend_debug_layer(path: str) -> None:
    """Have DirectML load the debug layer at `path` if it has none beside itself, and if their versions match."""
    own = next((each for each in modules.loaded_paths() if each.lower().endswith("\\directml.dll")), "")
    releases = {(modules.file_version(each) or each).rpartition(".")[0] for each in (own, path)}
    for name, prototype in (b"LoadLibraryW", _LoadLibrary), (b"LoadLibraryExW", _LoadLibraryEx):
        if len(releases) == 1 and (slot := hooks.import_slot(own, name)) is not None:
            hooks.redirect(slot, prototype(functools.partial(_load_or_borrow, prototype(slot.value or 0), path)))


def _load_or_borrow(load: Callable[..., int | None], spare: str, name: str | None, *options: int) -> int | None:
    is_layer = (name or "").lower().endswith("directml.debug.dll")
    return load(spare if is_layer and not Path(name or "").is_file() else name, *options)
