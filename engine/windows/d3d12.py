"""Use Direct3D 12's diagnostics: the debug layer and its message queue, DRED, and feature levels.

DRED (Device Removed Extended Data) records what the GPU was doing when it hung or was reset.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64, c_void_p

from engine.windows.com import Interface, failed, guid, system_dll

_DEVICE = guid("189819f1-1db6-4b57-be54-1821339b85f7")
_DEBUG = guid("344488b7-6846-474b-b989-f027448245e0")
_INFO_QUEUE = guid("0742a90b-c387-483f-b946-30a7e4e61458")
_DRED_SETTINGS = guid("82bc481c-6b9b-4030-aedb-7ee3d1df1e63")
_DRED_CLASS = guid("4a75bbc4-9ff4-4ad8-9f18-abae84dc5ff2")
_DRED = guid("98931d33-5ae8-4791-aa3c-1a73a2934e71")

_ENABLE_DEBUG_LAYER = 3  # ID3D12Debug
_GET_CONFIGURATION = 7  # ID3D12DeviceFactory
_CLEAR_MESSAGES, _GET_MESSAGE, _COUNT_MESSAGES = 4, 5, 8  # ID3D12InfoQueue
_BREADCRUMBS, _PAGE_FAULTS = 3, 4  # the same indices in DRED's settings interface and in its output interface
_FORCED_ON = 2
_FEATURE_LEVELS = {0xC200: "12_2", 0xC100: "12_1", 0xC000: "12_0", 0xB100: "11_1", 0xB000: "11_0"}
_OPERATIONS = {6: "dispatch", 7: "buffer copy", 9: "resource copy", 13: "clear", 15: "barrier"}
_OPERATIONS |= {35: "metacommand set-up", 36: "metacommand"}
_BREADCRUMB_RING = 65536
_MOST_COMMAND_LISTS = 1000


class _Message(ctypes.Structure):
    _fields_ = (("category", c_int32), ("severity", c_int32), ("id", c_int32), ("text", c_char_p), ("size", c_size_t))


class _Breadcrumbs(ctypes.Structure):
    _fields_ = (
        ("names_and_objects", c_void_p * 6),
        ("count", c_uint32),
        ("completed", ctypes.POINTER(c_uint32)),
        ("operations", ctypes.POINTER(c_uint32)),
        ("next", c_void_p),
    )


def enable_debug_layer() -> bool:
    """Switch the debug layer on for the devices that this process creates afterwards.

    Return False if that is impossible because Windows' Graphics Tools are not installed.
    """
    debug = _debug_interface(_DEBUG)
    if debug:
        debug.call(_ENABLE_DEBUG_LAYER)
    return debug is not None


def enable_dred() -> bool:
    """Switch on DRED's breadcrumbs and page-fault reports for later devices. Return whether Windows has DRED."""
    return _force_dred_on(_debug_interface(_DRED_SETTINGS))


def enable_dred_in(factory: Interface) -> bool:
    """Do as `enable_dred` for the devices of an ID3D12DeviceFactory, which the process's settings do not reach."""
    return _force_dred_on(
        Interface.receive(lambda out: factory.call(_GET_CONFIGURATION, _DRED_CLASS, _DRED_SETTINGS, out))
    )


def info_queue(device: Interface) -> Interface | None:
    """Return the device's queue of debug messages. It has one only if the debug layer is really active on it."""
    return device.query(_INFO_QUEUE)


def take_messages(queue: Interface) -> list[tuple[int, int, str]]:
    """Empty the queue, and return each message's severity, id and text. Severity 0 is the worst, and 4 the least."""
    messages = []
    for index in range(queue.call(_COUNT_MESSAGES, returns=c_uint64)):
        size = c_size_t()
        queue.call(_GET_MESSAGE, index, None, byref(size))
        buffer = ctypes.create_string_buffer(max(size.value, ctypes.sizeof(_Message)))
        if not failed(queue.call(_GET_MESSAGE, index, buffer, byref(size))):
            message = _Message.from_buffer(buffer)
            messages.append((message.severity, message.id, (message.text or b"").decode("mbcs", "replace")))
    queue.call(_CLEAR_MESSAGES)
    return messages


def read_dred(device: Interface) -> Iterator[str]:
    """Yield lines that say what a removed device was doing. The operation that they name is only approximate."""
    dred = device.query(_DRED)
    if dred is None:
        return
    with dred:
        head = c_void_p()
        address = None if failed(dred.call(_BREADCRUMBS, byref(head))) else head.value
        for number in range(_MOST_COMMAND_LISTS):
            if not address:
                break
            node = _Breadcrumbs.from_address(address)
            done = node.completed[0] if node.completed else 0
            if done < node.count:
                kind = node.operations[done % _BREADCRUMB_RING]
                name = _OPERATIONS.get(kind, f"operation type {kind}")
                yield f"Command list {number} stopped after {done} of {node.count} operations, at a {name}"
            address = node.next
        fault = (c_uint64 * 3)()  # the address, and two lists of allocations
        if not failed(dred.call(_PAGE_FAULTS, fault)) and fault[0]:
            yield f"Page fault at GPU address 0x{fault[0]:X}"


def feature_level(adapter: Interface) -> str:
    """Return the highest feature level of a DXGI adapter, such as "12_1", or "none" without Direct3D 12.

    Asking wakes the GPU and runs its driver, which may crash, so only a worker may call this.
    """
    create = system_dll("d3d12.dll").D3D12CreateDevice
    supported = (
        name
        for level, name in _FEATURE_LEVELS.items()
        if not failed(create(c_void_p(adapter.address), level, _DEVICE, None))
    )
    return next(supported, "none")


def _force_dred_on(settings: Interface | None) -> bool:
    if settings:
        settings.call(_BREADCRUMBS, _FORCED_ON)
        settings.call(_PAGE_FAULTS, _FORCED_ON)
    return settings is not None


def _debug_interface(iid: bytes) -> Interface | None:
    return Interface.receive(lambda out: system_dll("d3d12.dll").D3D12GetDebugInterface(iid, out))
