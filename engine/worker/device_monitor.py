"""Tell the app what only the worker can see of its device: the libraries, the video memory and the debug messages."""

import math
import sys
import time
from typing import Any

from engine.shared_types import Binding
from engine.worker import machine, protocol
from engine.worker.channel import Channel

_POLL_INTERVAL_S = 0.5


class DeviceMonitor:
    """Until `watch_direct3d` is called there is no device to watch, and only the libraries are reported."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._watch: Any = None  # a DeviceWatch, which exists only on Windows
        self._memory: Any = None  # a MemoryWatch, in its place
        self._polled_at_s = -math.inf

    @property
    def luid(self) -> int | None:
        """The LUID of the GPU that the runtime was seen to use."""
        return watch.luid if (watch := self._watch or self._memory) else None

    def watch_direct3d(self, library: str, request_id: int, *, capture: bool) -> None:
        """Hook the creation of a device by the runtime's DLL. Call this between importing it and loading a model."""
        if sys.platform == "win32" and self._watch is None:
            from engine.windows.directml import DeviceWatch  # only a worker on DirectML loads Direct3D

            def on_layers(came_on: dict[str, bool]) -> None:
                self._channel.send(protocol.Layers(request_id, came_on))

            self._watch = DeviceWatch(library, on_layers if capture else None)

    def find_gpu(self, binding: Binding) -> None:
        """On Windows, find out which GPU a plug-in has loaded its model onto."""
        if sys.platform == "win32" and binding.plugin and binding.luid is not None:
            from engine.windows.dxgi import MemoryWatch

            self._memory = MemoryWatch(binding.luid)

    def removed_reason(self) -> int:
        """Return the HRESULT with which the device was removed, or 0 while it works."""
        return int(self._watch.removed_reason()) if self._watch else 0

    def send_libraries(self, request_id: int) -> None:
        self._channel.send(protocol.Libraries(request_id, machine.loaded_libraries()))

    def poll(self, request_id: int) -> None:
        """Send the debug messages and the video memory. This happens only in a request, so it wakes no idle GPU."""
        self._polled_at_s = time.monotonic()
        for message in self._watch.take_messages() if self._watch else []:
            self._channel.send(protocol.Note(request_id, *message))
        if (watch := self._watch or self._memory) and (memory := watch.video_memory()):
            self._channel.send(protocol.VideoMemory(request_id, *memory))

    def poll_if_due(self, request_id: int) -> None:
        if time.monotonic() - self._polled_at_s > _POLL_INTERVAL_S:
            self.poll(request_id)

    def send_failure_details(self, request_id: int) -> None:
        """Send all that could explain a failure, before the app ends this process."""
        self.send_libraries(request_id)
        self.poll(request_id)
        for text in self._watch.read_dred() if self._watch else []:
            self._channel.send(protocol.Note(request_id, "dred", "error", text))
