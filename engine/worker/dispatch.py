"""Answer the supervisor's requests, one at a time, until it closes the channel."""

import ctypes
import locale
import os
import signal
import sys
import traceback

from engine.worker import machine, protocol
from engine.worker.channel import Channel
from engine.worker.graphs import run_graph
from engine.worker.loaded_model import Session

_PR_SET_PDEATHSIG = 1


def serve(parent_pid: int) -> None:
    channel = Channel()
    _prepare_process(parent_pid)
    channel.send(protocol.Hello(protocol.PROTOCOL_VERSION, os.getpid()))
    session = Session(channel)
    while True:
        session.use_idle_time()
        request = channel.receive()
        try:
            match request:
                case protocol.Load():
                    channel.send(session.load(request))
                case protocol.Activate():
                    channel.send(session.activate(request))
                case protocol.ParseConfig():
                    channel.send(session.parse_config(request))
                case protocol.Generate():
                    channel.send(session.generate(request))
                case protocol.Trace():
                    channel.send(session.trace(request))
                case protocol.RunGraph():
                    channel.send(run_graph(channel, request))
                case protocol.QueryMachine():
                    channel.send(_probe(session, request))
        except Exception as error:
            print(f"\n{traceback.format_exc()}", file=sys.stderr)
            session.send_last_words(request.id)
            channel.send(protocol.Failed(request.id, _message(error), session.removed_reason()))


def _probe(session: Session, request: protocol.QueryMachine) -> protocol.MachineQueried:
    runtime = import_error = None
    try:
        runtime = session.import_runtime(request.id)
    except Exception as error:
        import_error = _message(error)
    levels = machine.feature_levels(request.luids)
    session.send_libraries(request.id)
    return protocol.MachineQueried(request.id, levels, runtime, import_error)


def _prepare_process(parent_pid: int) -> None:
    if sys.platform == "win32":
        from engine.windows.processes import isolate_this_process

        isolate_this_process()
    elif sys.platform == "linux":
        # The closed channel is not enough: the runtime holds the GIL, so a hung worker would never notice it.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_pid:
            os._exit(0)


def _message(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        # Windows words its errors in the local code page and the binding assumes UTF-8. The real error is inside.
        return error.object.decode(locale.getencoding(), "replace")
    return f"{type(error).__name__}: {error}".strip()
