"""Count what this process asks of a GPU, by wrapping methods that all devices of their kind share."""

import ctypes
from collections import Counter
from ctypes import WINFUNCTYPE, c_uint32, c_void_p
from importlib.util import find_spec
from pathlib import Path

from engine.windows import dxgi, hooks
from engine.windows.com import Interface, guid, system_dll

_D3D12_DEVICE, _DML_DEVICE1 = guid("189819f1-1db6-4b57-be54-1821339b85f7"), guid("a0884f9a-d2be-4355-aa5d-5901281ad1d2")


def _count(counts, name, instance, index, arguments):
    kind = WINFUNCTYPE(c_uint32, *[c_void_p] * arguments)
    real = kind((slot := instance.slot(index)).value)

    def counted(*given):
        counts[name] += 1
        return real(*given)

    hooks.redirect(slot, kind(counted))


def count_gpu_work(luid):
    """Return a Counter that from now on counts new buffers, heaps and descriptor heaps, and compiled graphs."""
    counts, adapter = Counter(), c_void_p(dxgi.Factory().open(luid).address)
    device = Interface.receive(
        lambda out: system_dll("d3d12.dll").D3D12CreateDevice(adapter, 0xB000, _D3D12_DEVICE, out)
    )
    library = ctypes.WinDLL(str(Path(find_spec("onnxruntime").origin).parent / "capi" / "DirectML.dll"))
    directml = Interface.receive(
        lambda out: library.DMLCreateDevice1(c_void_p(device.address), 0, 0x5000, _DML_DEVICE1, out)
    )
    _count(counts, "descriptor_heaps", device, 14, 4)
    _count(counts, "buffers", device, 27, 8)
    _count(counts, "heaps", device, 28, 4)
    _count(counts, "compiles", directml, 17, 5)
    return counts
