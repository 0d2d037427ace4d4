"""The worker's model if it is an embedding model: one graph on plain ONNX Runtime, which turns texts into vectors."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from engine.worker import protocol, sessions
from engine.worker.channel import Channel
from engine.worker.device_monitor import DeviceMonitor
from engine.worker.sampling import NOT_FINITE

_BATCH_TOKENS = 512  # keeps a run far from the time after which Windows resets a GPU, and Stop quick
_DEVICE_TYPES = {"CPUExecutionProvider": "CPU", "DmlExecutionProvider": "DirectML", "WebGpuExecutionProvider": "WebGPU"}


class LoadedEncoder:
    def __init__(self, channel: Channel, monitor: DeviceMonitor, request: protocol.Load) -> None:
        assert request.graph
        self._channel, self._monitor, self._pooling = channel, monitor, request.pooling
        channel.send(protocol.Entered(request.id, "load"))
        if request.binding.uses_direct3d:
            monitor.watch_direct3d(sessions.NATIVE_LIBRARY, request.id, capture=request.capture)
        graph, settings = Path(request.graph).read_bytes(), request.session_options
        settings |= {"session.force_spinning_stop": "1"}  # the model that chats needs the processor next
        self._session = sessions.open_session(graph, request.folder, request.binding, settings)
        self.device_type = _DEVICE_TYPES[self._session.get_providers()[0]]
        monitor.find_gpu(request.binding)
        monitor.send_libraries(request.id)

    def embed(self, request: protocol.Embed) -> protocol.Finished:
        self._channel.send(protocol.Entered(request.id, "prefill"))
        for indices in _batches(request.texts):
            if self._channel.is_cancelled(request.id):
                return protocol.Finished(request.id, "stopped")
            vectors = self._vectors([request.texts[index] for index in indices])
            self._channel.send(protocol.Embedded(request.id, indices, vectors))
        return protocol.Finished(request.id, "end")

    def _vectors(self, texts: list[list[int]]) -> list[list[float]]:
        """The first text is the longest, and the others are padded to it."""
        tokens = np.array([text + [0] * (len(texts[0]) - len(text)) for text in texts], np.int32)
        positions = np.arange(tokens.shape[1], dtype=np.int32)
        is_real = (positions < np.array([len(text) for text in texts])[:, None]).astype(np.float32)
        (states,) = self._session.run(None, {"tokens": tokens, "positions": positions, "is_real": is_real})
        pooled = states[:, 0] if self._pooling == "first" else (states * is_real[..., None]).sum(1)
        if not np.isfinite(pooled).all():
            raise FloatingPointError(NOT_FINITE.replace("logits", "states"))
        vectors: list[list[float]] = (pooled / np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12)).tolist()
        return vectors


def _batches(texts: list[list[int]]) -> Iterator[list[int]]:
    """Yield the indices of texts of similar lengths, the longest first."""
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while order:
        count = max(1, _BATCH_TOKENS // len(texts[order[0]]))
        yield order[:count]
        order = order[count:]
