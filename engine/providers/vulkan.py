"""A script that prints Vulkan's devices as JSON. It runs in a process of its own, because it loads every driver.

The structures are read by their offsets, which the Vulkan specification fixes for 64-bit systems.
"""

import ctypes
import json
import struct
from typing import Any

_VULKAN_1_1 = 1 << 22 | 1 << 12
_APPLICATION, _INSTANCE, _FEATURES, _PROPERTIES = 0, 1, 1000059000, 1000059001
_FLOAT16_FEATURES, _DRIVER_PROPERTIES, _PCI_PROPERTIES = 1000082000, 1000196000, 1000212000
_KINDS = {1: "integrated", 2: "discrete", 3: "discrete", 4: "software"}  # 3 is a virtual machine's GPU
_ROOM_BYTES = 1024  # more than the largest structure here
_BODY = 16  # the offset of a structure's own fields, after sType and pNext
_HEAPS, _DEVICE_LOCAL = 260, 1  # the offset of memoryHeapCount, and the flag of a heap in the GPU's own memory


def list_devices() -> list[dict[str, Any]]:
    """Return a description of each Vulkan device, or an empty list if Vulkan's loader or a driver is missing."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return []
    application, creation, instance = _structure(_APPLICATION), _structure(_INSTANCE), ctypes.c_void_p()
    struct.pack_into("I", application, 44, _VULKAN_1_1)
    struct.pack_into("P", creation, 24, ctypes.addressof(application))
    if vulkan.vkCreateInstance(creation, None, ctypes.byref(instance)) < 0:
        return []
    count, handles = ctypes.c_uint32(32), (ctypes.c_void_p * 32)()
    if vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
        return []
    return [_describe(vulkan, ctypes.c_void_p(handle)) for handle in handles[: count.value]]


def _describe(vulkan: Any, device: ctypes.c_void_p) -> dict[str, Any]:
    pci, float16, memory = _structure(_PCI_PROPERTIES), _structure(_FLOAT16_FEATURES), _structure(0)
    driver = _structure(_DRIVER_PROPERTIES, pci)
    vulkan.vkGetPhysicalDeviceProperties2(device, properties := _structure(_PROPERTIES, driver))
    vulkan.vkGetPhysicalDeviceFeatures2(device, _structure(_FEATURES, float16))
    vulkan.vkGetPhysicalDeviceMemoryProperties(device, memory)
    vendor_id, device_id, kind, name = struct.unpack_from("8x3I256s", properties, _BODY)
    heaps = [struct.unpack_from("QI", memory, _HEAPS + 4 + 16 * index) for index in range(memory.raw[_HEAPS])]
    address = struct.unpack_from("4I", pci, _BODY)
    return {
        "name": _text(name),
        "kind": _KINDS.get(kind, "integrated"),
        "vendor_id": vendor_id,
        "device_id": device_id,
        "memory_bytes": max((size for size, flags in heaps if flags & _DEVICE_LOCAL), default=0),
        "driver": " ".join(map(_text, struct.unpack_from("4x256s256s", driver, _BODY))).strip() or None,
        "pci_address": "{:04x}:{:02x}:{:02x}.{:x}".format(*address) if any(address) else None,
        "has_fp16": bool(struct.unpack_from("I", float16, _BODY)[0]),
    }


def _structure(kind: int, following: Any = None) -> Any:
    """Return a zeroed Vulkan structure whose sType is `kind`, and whose pNext points to `following`."""
    buffer = ctypes.create_string_buffer(_ROOM_BYTES)
    struct.pack_into("IP", buffer, 0, kind, ctypes.addressof(following) if following else 0)
    return buffer


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


if __name__ == "__main__":
    print(f"\n{json.dumps(list_devices())}", flush=True)  # on a line of its own, whatever a driver printed
