"""See which Direct3D device the runtime hands to DirectML.

The runtime's API says "DirectML" without naming an adapter. It finds DMLCreateDevice1 with GetProcAddress, so we
answer that one look-up with a wrapper, which receives the very device that will do the work.
"""

import sys

assert sys.platform == "win32"

import ctypes
from ctypes import WINFUNCTYPE, byref, c_uint32, c_uint64, c_void_p

from engine.windows import dxgi, hooks
from engine.windows.com import Interface, failed

_GET_REMOVED_REASON, _GET_ADAPTER_LUID = 37, 43  # ID3D12Device
_GetProcAddress = WINFUNCTYPE(c_void_p, c_void_p, c_void_p)
_CreateDevice1 = WINFUNCTYPE(c_uint32, c_void_p, c_uint32, c_uint32, c_void_p, c_void_p)


class DeviceWatch:
    """Make it after importing the runtime and before loading a model. `luid` stays None if nothing was seen."""

    def __init__(self) -> None:
        self.luid: int | None = None
        self._device: Interface | None = None
        self._adapter: Interface | None = None
        slot = hooks.import_slot("onnxruntime-genai.dll", b"GetProcAddress")
        if slot is None:
            return
        look_up = _GetProcAddress(slot.value or 0)

        def get_proc_address(module: int, name: int) -> int | None:
            address: int | None = look_up(module, name)
            is_ordinal = name <= 0xFFFF
            if address and not is_ordinal and ctypes.string_at(name) == b"DMLCreateDevice1":
                return self._wrap(address)
            return address

        hooks.redirect(slot, _GetProcAddress(get_proc_address))

    def removed_reason(self) -> int:
        return self._device.call(_GET_REMOVED_REASON) if self._device else 0

    def video_memory(self) -> tuple[int, int] | None:
        return dxgi.video_memory(self._adapter) if self._adapter else None

    def _wrap(self, address: int) -> int:
        create = _CreateDevice1(address)

        def create_device(device: int, flags: int, level: int, iid: int, out: int) -> int:
            status: int = create(device, flags, level, iid, out)
            if not failed(status):
                self._adopt(Interface.borrow(device))
            return status

        return hooks.address_of(_CreateDevice1(create_device))

    def _adopt(self, device: Interface) -> None:
        luid = c_uint64()
        device.call(_GET_ADAPTER_LUID, byref(luid))
        self._device, self.luid = device, luid.value
        self._adapter = dxgi.Factory().open(luid.value)
