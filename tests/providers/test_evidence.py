import pytest
from msgspec.structs import replace

from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.directml import classify, format_luid
from engine.providers.evidence import WrongDeviceError, confirm
from engine.providers.provider import Sighting, unconfirmed

BIG = Device("gpu:0", "Big", "dml", "discrete", "pci:a", 2**33, luid=format_luid(0xA))
SMALL = Device("gpu:1", "Small", "dml", "integrated", "pci:b", 2**27, luid=format_luid(0xB))
DEVICES = [BIG, SMALL, Device("cpu", "Chip", "cpu", "cpu", "cpu", 2**34)]


@pytest.mark.parametrize(("device_type", "luid", "name"), [("CPU", None, "Chip"), ("DirectML", 0xB, "Small")])
def test_a_model_that_landed_on_another_device_is_refused(device_type, luid, name):
    with pytest.raises(WrongDeviceError, match=f"on {name} instead of Big"):
        confirm(BIG, Sighting(device_type, luid, 1), DEVICES)


def test_without_a_luid_the_gpu_is_not_called_verified():
    in_use = confirm(BIG, Sighting("DirectML", None, 1), DEVICES)

    assert not in_use.verified and in_use.evidence.startswith("No evidence")


def test_a_runs_conversion_is_known_without_fp16_and_after_its_gpu_is_gone():
    devices = DeviceList()
    devices.devices = [replace(BIG, has_fp16=False)]

    assert [devices.layout_of(unconfirmed(gpu)) for gpu in (BIG, SMALL)] == ["cpu", "dml"]


def test_the_systems_word_on_a_gpus_kind_beats_its_memory():
    assert classify(False, True, 2**33) == "integrated"
    assert [classify(False, None, size) for size in (2**27, 2**33)] == ["integrated", "discrete"]
