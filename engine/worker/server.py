"""Answer the supervisor's requests, one at a time, until it closes the channel."""

import ctypes
import faulthandler
import locale
import os
import signal
import sys
import traceback

from engine import protocol
from engine.worker.channel import Channel
from engine.worker.session import Session

_PR_SET_PDEATHSIG = 1


def serve(parent_pid: int) -> None:
    channel = Channel()
    _prepare_process(parent_pid)
    channel.send(protocol.Hello(protocol.PROTOCOL_VERSION, os.getpid()))
    session = Session(channel)
    while True:
        request = channel.receive()
        try:
            if isinstance(request, protocol.Load):
                channel.send(session.load(request))
            else:
                channel.send(session.generate(request))
        except Exception as error:
            print(f"\n{traceback.format_exc()}", file=sys.stderr)
            channel.send(protocol.Failed(request.id, _message(error), session.removed_reason()))


def _prepare_process(parent_pid: int) -> None:
    faulthandler.enable()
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
