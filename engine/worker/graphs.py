"""Run any ONNX graph with plain ONNX Runtime, for the lab. The tensors come and go as files."""

from pathlib import Path

import numpy as np

from engine.worker import protocol, sessions
from engine.worker.channel import Channel
from engine.worker.device_monitor import DeviceMonitor


def run_graph(channel: Channel, monitor: DeviceMonitor, request: protocol.RunGraph) -> protocol.GraphRan:
    channel.send(protocol.Entered(request.id, "load"))
    if request.binding.uses_direct3d:
        monitor.watch_direct3d(sessions.NATIVE_LIBRARY, request.id, capture=request.capture)
    monitor.send_libraries(request.id)
    settings = {"graph_optimization_level": request.optimization, "log_severity_level": 0 if request.capture else 3}
    session = sessions.open_session(Path(request.graph).read_bytes(), request.folder, request.binding, settings)
    monitor.send_libraries(request.id)
    channel.send(protocol.Entered(request.id, "run"))
    with np.load(request.feeds) as stored:
        feeds = {name: stored[f"arr_{index}"] for index, name in enumerate(request.inputs)}
    results = zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True)
    tensors = {name: value for name, value in results if isinstance(value, np.ndarray) and value.dtype.kind in "biuf"}
    np.savez(request.results, *tensors.values())
    monitor.poll(request.id)
    return protocol.GraphRan(request.id, list(tensors), monitor.luid)
