import os
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
_VULKAN = os.environ.get("DMLCHAT_TEST_VULKAN") or _CACHE / "dmlchat-vulkan"


@pytest.fixture(autouse=True)
def vulkan(home, monkeypatch):
    """Software Vulkan, or with DMLCHAT_TEST_VULKAN=system the machine's own GPU."""
    monkeypatch.delenv("DMLCHAT_WEBGPU")
    if _VULKAN != "system":
        driver = next(Path(_VULKAN).glob("share/vulkan/icd.d/lvp_icd*.json"), None)
        if driver is None:
            (pytest.fail if "DMLCHAT_TEST_VULKAN" in os.environ else pytest.skip)("needs tests/webgpu/setup")
        monkeypatch.setenv("LD_LIBRARY_PATH", f"{_VULKAN}/lib")
        monkeypatch.setenv("VK_DRIVER_FILES", str(driver))
        monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
