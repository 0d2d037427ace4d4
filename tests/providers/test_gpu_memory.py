import pytest

from engine.providers import gpu_memory
from engine.providers.devices import Device
from engine.providers.evidence import WrongDeviceError, confirm
from engine.providers.provider import Sighting

AMD = Device("gpu:0", "Radeon", "webgpu", "discrete", "pci:1002:744c:0", 2**34, pci_address="0000:03:00.0")
INTEL = Device("gpu:1", "Iris", "webgpu", "integrated", "pci:8086:46a6:0", 2**33, pci_address="0000:00:02.0")


def test_the_kernels_figures_are_summed_for_each_gpu_and_each_client_counts_once(tmp_path):
    radeon = "drm-pdev:\t0000:03:00.0\ndrm-client-id:\t4\ndrm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t1 MiB\n"
    iris = "drm-client-id:\t9\ndrm-pdev:\t0000:00:02.0\ndrm-total-system0:\t8 MiB\ndrm-resident-system0:\t4096\n"
    (folder := tmp_path / "7" / "fdinfo").mkdir(parents=True)
    for number, text in enumerate(["pos:\t0\n", radeon, radeon, iris]):
        (folder / str(number)).write_text(text)

    assert [gpu_memory.held_bytes(gpu, 7, tmp_path) for gpu in (AMD, INTEL)] == [3 * 2**20, 4096]


def test_on_webgpu_the_gpu_in_use_is_the_one_that_holds_the_workers_memory(monkeypatch):
    held, loaded = {AMD: 0, INTEL: 0}, Sighting("WebGPU", None, 1)
    monkeypatch.setattr(gpu_memory, "held_bytes", lambda gpu, _: held[gpu])
    assert not confirm(AMD, loaded, [AMD, INTEL]).verified

    held |= {AMD: 2**20, INTEL: 2**28}

    assert confirm(INTEL, loaded, [AMD, INTEL]).verified
    with pytest.raises(WrongDeviceError, match="on Iris instead of Radeon"):
        confirm(AMD, loaded, [AMD, INTEL])
