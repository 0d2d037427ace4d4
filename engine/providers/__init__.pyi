from .device_list import DeviceList as DeviceList
from .devices import ALTERNATIVE as ALTERNATIVE
from .devices import CPU as CPU
from .devices import Device as Device
from .table import provider_of as provider_of
from .usage import memory_bytes as memory_bytes
from .webgpu_listing import list_gpus_ahead as list_gpus_ahead
