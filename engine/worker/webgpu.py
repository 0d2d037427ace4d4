"""Load the WebGPU plug-in, and steer it to the chosen GPU."""

import os


def plugin_path(pci_ids: list[int] | None) -> str:
    """The plug-in takes whichever GPU Vulkan ranks first, so Vulkan's loader and Mesa are asked to hide the others."""
    import onnxruntime_ep_webgpu as plugin

    if pci_ids:
        os.environ["VK_LOADER_DEVICE_ID_FILTER"] = hex(pci_ids[1])
        os.environ["MESA_VK_DEVICE_SELECT"] = "{:x}:{:x}!".format(*pci_ids)
    return str(plugin.get_library_path())
