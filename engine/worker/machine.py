"""Facts that only the worker can find out: which native libraries are really loaded, and what the GPUs support."""

import ctypes
import re
import sys
from pathlib import Path

# The runtime, DirectX, Vulkan, the C++ runtime, and the vendors' user-mode drivers.
RELEVANT = re.compile(
    r"(^|[\\/])((lib)?onnxruntime|directml|d3d12|dxgi|dxcore|msvcp140|vcruntime140|libstdc\+\+|nvwgf|amdxc|igd"
    r"|nvldumd|atidxx|qcdx|libvulkan|libGLX_nvidia|amdvlk)[^\\/]*$",
    re.IGNORECASE,
)


if sys.platform == "win32":
    from engine.windows.modules import file_version as file_version
    from engine.windows.modules import loaded_paths
else:

    def loaded_paths() -> list[str]:
        if sys.platform == "linux":
            lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
            return [line.split(maxsplit=5)[-1] for line in lines]
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = ctypes.c_char_p
        return [system._dyld_get_image_name(index).decode() for index in range(system._dyld_image_count())]

    def file_version(path: str) -> str | None:
        match = re.search(r"\d+\.\d+\.\d+", Path(path).name)
        return match[0] if match else None


def loaded_libraries() -> dict[str, str | None]:
    """Return the version of each loaded library that matters to a report, by its path."""
    return {path: file_version(path) for path in dict.fromkeys(loaded_paths()) if RELEVANT.search(path)}


def feature_levels(luids: list[int]) -> list[str]:
    """Return the highest Direct3D feature level of each GPU, or "none" for one that cannot be opened."""
    levels: list[str] = []
    if sys.platform == "win32" and luids:
        from engine.windows import d3d12, dxgi  # only a worker that is asked about a GPU loads Direct3D

        factory = dxgi.Factory()
        levels = [d3d12.feature_level(gpu) if (gpu := factory.open(luid)) else "none" for luid in luids]
    return levels


def vendor_providers() -> dict[str, str]:
    """Return the providers that Windows ML offers for this computer, each with its state. Nothing is downloaded."""
    from windowsml import EpCatalog  # only the Windows ML runtime has it

    with EpCatalog() as catalog:
        return {provider.name: provider.ready_state.name for provider in catalog.find_all_providers()}
