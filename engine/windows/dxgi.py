"""List the GPUs through DXGI and read their memory budgets, without creating a device, which would wake a GPU."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from ctypes import byref, c_bool, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass

from engine.windows.com import Interface, failed, guid, system_dll
from engine.windows.hooks import redirect

_FACTORY6 = guid("c1b6694f-ff09-44a9-b03c-77900a0a1d17")
_ADAPTER3 = guid("645967a4-1392-4310-a798-8053ce3e93fd")
_DXGI_DEVICE = guid("54ec77fa-1377-44e6-8c32-88fd5f44c84c")
_CORE_FACTORY = guid("78ee5945-c36e-4b13-a669-005dd11c0f06")
_CORE_ADAPTER = guid("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e")
_CORE_LIST = guid("526c7776-40e9-459b-b711-f32ad76dfc28")
_NPU = guid("d46140c4-add7-451b-9e56-06fe8c3b58ed")

_CREATE_LIST, _GET_LISTED, _COUNT, _DRIVER_DESCRIPTION = 3, 3, 4, 2  # IDXCoreAdapterFactory, IDXCoreAdapterList
_ENUM_ADAPTERS1, _IS_CURRENT, _ENUM_BY_LUID, _ENUM_BY_PREFERENCE = 12, 13, 26, 29  # IDXGIFactory6
_CHECK_INTERFACE_SUPPORT, _GET_DESC1, _QUERY_VIDEO_MEMORY = 9, 10, 14  # IDXGIAdapter3
_GET_ADAPTER_BY_LUID, _GET_PROPERTY = 4, 6  # IDXCoreAdapterFactory, IDXCoreAdapter
_HIGH_PERFORMANCE, _FLAG_SOFTWARE, _IS_INTEGRATED = 2, 2, 12
_NOT_FOUND = 0x887A0002
_LEAST_MODEL_BYTES = 2**20
_BASIC_RENDER_DRIVER = (0x1414, 0x8C)


class _Description(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_wchar * 128),
        ("vendor", c_uint32),
        ("device", c_uint32),
        ("subsystem", c_uint32),
        ("revision", c_uint32),
        ("dedicated_video", c_uint64),
        ("dedicated_system", c_uint64),
        ("shared", c_uint64),
        ("luid", c_uint64),
        ("flags", c_uint32),
    )


@dataclass(frozen=True)
class DxgiAdapter:
    """A GPU, or a software renderer, as DXGI describes it. `luid` identifies it until it or Windows restarts."""

    name: str
    vendor_id: int
    device_id: int
    subsystem_id: int
    dedicated_bytes: int
    shared_bytes: int
    luid: int
    driver: str | None
    software: bool
    integrated: bool | None  # None where DXCore, which came with Windows 10 2004, does not say


class Factory:
    """A DXGI factory, which lists the GPUs as they were when it was created."""

    def __init__(self) -> None:
        factory = Interface.receive(lambda out: system_dll("dxgi.dll").CreateDXGIFactory1(_FACTORY6, out))
        if factory is None:
            raise OSError("DXGI 1.6 is not available: DirectML needs Windows 10 1903 or later")
        self._factory = factory

    def is_current(self) -> bool:
        """Return False once a GPU has been added or removed, which also happens during a driver update."""
        return bool(self._factory.call(_IS_CURRENT))

    def adapters(self) -> list[DxgiAdapter]:
        """Return the GPUs, fastest first, which is also the order in which GenAI searches them."""
        found: list[DxgiAdapter] = []
        for adapter, description in self._each():
            # Remote Desktop's DXGI adapters render in software but lack the flag. They follow the first that has it.
            software = (
                bool(description.flags & _FLAG_SOFTWARE)
                or (description.vendor, description.device) == _BASIC_RENDER_DRIVER
                or any(earlier.software for earlier in found)
            )
            with adapter:
                driver = _driver_version(adapter)
            found.append(
                DxgiAdapter(
                    name=description.name.strip(),
                    vendor_id=description.vendor,
                    device_id=description.device,
                    subsystem_id=description.subsystem,
                    dedicated_bytes=description.dedicated_video,
                    shared_bytes=description.shared,
                    luid=description.luid,
                    driver=driver,
                    software=software,
                    integrated=_is_integrated(description.luid),
                )
            )
        return found

    def open(self, luid: int) -> Interface | None:
        """Return the DXGI adapter with this LUID, which the caller must release, or None if there is none."""
        return Interface.receive(lambda out: self._factory.call(_ENUM_BY_LUID, luid, _ADAPTER3, out))

    def plain_order(self) -> list[int]:
        """Return the GPUs' LUIDs in the order of EnumAdapters1, which begins with the one that drives the display."""
        luids: list[int] = []
        while adapter := Interface.receive(lambda out: self._factory.call(_ENUM_ADAPTERS1, len(luids), out)):
            with adapter:
                adapter.call(_GET_DESC1, byref(description := _Description()))
            luids.append(description.luid)
        return luids

    def hide_all_but(self, luid: int) -> None:
        """Have every factory of this process list one GPU alone, from now on, whatever preference it is asked for.

        This chooses the GPU for WebGPU, which takes the first of that list. `plain_order` and `open` still find all.
        """

        def list_one(factory: int, index: int, _preference: int, iid: int, out: int) -> int:
            if index == 0:
                return Interface(factory).call(_ENUM_BY_LUID, luid, iid, out)
            c_void_p.from_address(out).value = None
            return _NOT_FOUND

        prototype = ctypes.WINFUNCTYPE(c_uint32, c_void_p, c_uint32, c_uint32, c_void_p, c_void_p)
        redirect(self._factory.slot(_ENUM_BY_PREFERENCE), prototype(list_one))

    def close(self) -> None:
        self._factory.release()

    def _each(self) -> Iterator[tuple[Interface, _Description]]:
        for index in itertools.count():
            adapter = self._adapter_at(index)
            if adapter is None:
                return
            description = _Description()
            adapter.call(_GET_DESC1, byref(description))
            yield adapter, description

    def _adapter_at(self, index: int) -> Interface | None:
        return Interface.receive(
            lambda out: self._factory.call(_ENUM_BY_PREFERENCE, index, _HIGH_PERFORMANCE, _ADAPTER3, out)
        )


def plain_index(luid: int) -> int | None:
    """Return the `device_id` by which plain ONNX Runtime knows a GPU, or None if the GPU is gone."""
    with contextlib.closing(Factory()) as factory:
        luids = factory.plain_order()
    return luids.index(luid) if luid in luids else None


def video_memory(adapter: Interface) -> tuple[int, int] | None:
    """Return this process's memory use on a GPU and its budget there, in bytes, or None if DXGI does not say.

    The use counts both the GPU's own memory and shared system memory. The budget is for the GPU's own memory only.
    """
    (own_budget, own_use), (_, shared_use) = _segment_groups(adapter)
    return (own_use + shared_use, own_budget) if own_budget else None


class MemoryWatch:
    """Finds the GPU on which this process holds its memory, for a provider that does not say which it took."""

    def __init__(self, expected: int) -> None:
        """The other GPUs are asked, and so woken, only if the `expected` one holds nothing."""
        self.luid: int | None = None
        self._adapter: Interface | None = None
        with contextlib.closing(Factory()) as factory:
            for luid in dict.fromkeys([expected, *factory.plain_order()]):
                if (adapter := factory.open(luid)) and (video_memory(adapter) or (0, 0))[0] > _LEAST_MODEL_BYTES:
                    self.luid, self._adapter = luid, adapter
                    break

    def video_memory(self) -> tuple[int, int] | None:
        return video_memory(self._adapter) if self._adapter else None


def budget(luid: int, *, with_shared: bool) -> int | None:
    """Return how many bytes Windows would let a process use on a GPU, given what all other processes hold.

    `with_shared` adds the system memory that the GPU may use. The result is None if the GPU is gone or gives no figure.
    """
    with contextlib.closing(Factory()) as factory:
        adapter = factory.open(luid)
    if adapter is None:
        return None
    with adapter:
        (own, _), (shared, _) = _segment_groups(adapter)
    return (own + shared if with_shared else own) or None


def _segment_groups(adapter: Interface) -> list[tuple[int, int]]:
    """Return (budget, use) for the GPU's own memory and then for shared memory, with zeros if a query fails."""
    groups = [(c_uint64 * 4)(), (c_uint64 * 4)()]  # DXGI_QUERY_VIDEO_MEMORY_INFO; its last two fields are unused
    for index, group in enumerate(groups):
        adapter.call(_QUERY_VIDEO_MEMORY, 0, index, group)
    return [(group[0], group[1]) for group in groups]


def _driver_version(adapter: Interface) -> str | None:
    fields = (ctypes.c_uint16 * 4)()
    if failed(adapter.call(_CHECK_INTERFACE_SUPPORT, _DXGI_DEVICE, fields)):
        return None
    return ".".join(map(str, reversed(fields[:])))


def npus() -> list[str]:
    """Return the names of the NPUs, which DXCore lists from Windows 11 24H2 on."""
    factory, names = _core_factory(), list[str]()
    listed = factory and Interface.receive(lambda out: factory.call(_CREATE_LIST, 1, _NPU, _CORE_LIST, out))
    for index in range(listed.call(_COUNT) if listed else 0):
        if adapter := Interface.receive(functools.partial(listed.call, _GET_LISTED, index, _CORE_ADAPTER)):  # type: ignore[union-attr]
            with adapter:
                adapter.call(_GET_PROPERTY, _DRIVER_DESCRIPTION, 255, name := ctypes.create_string_buffer(256))
            names.append(name.value.decode("utf-8", "replace") or "An unnamed NPU")
    for each in filter(None, (listed, factory)):
        each.release()
    return names


def _core_factory() -> Interface | None:
    try:
        create = system_dll("dxcore.dll").DXCoreCreateAdapterFactory
    except OSError:
        return None
    return Interface.receive(lambda out: create(_CORE_FACTORY, out))


def _is_integrated(luid: int) -> bool | None:
    if (factory := _core_factory()) is None:
        return None
    with factory:
        adapter = Interface.receive(
            lambda out: factory.call(_GET_ADAPTER_BY_LUID, byref(c_uint64(luid)), _CORE_ADAPTER, out)
        )
        if adapter is None:
            return None
        with adapter:
            answer = c_bool()
            return None if failed(adapter.call(_GET_PROPERTY, _IS_INTEGRATED, 1, byref(answer))) else answer.value
