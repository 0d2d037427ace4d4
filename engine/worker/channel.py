"""The worker's end of the pipes, moved to where native code cannot print into them."""

import faulthandler
import os
import queue
import threading

from engine.worker import protocol


class Channel:
    """Receives the app's requests and sends the responses. It must be made before any native code is imported.

    The runtime prints to standard output, without a newline. On Windows, importing numpy hangs while a thread waits on
    standard input. So both pipes move to private descriptors, and 0 and 1 become the null device and the log.
    """

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        null = os.open(os.devnull, os.O_RDONLY)
        os.dup2(null, 0)
        os.close(null)
        os.dup2(2, 1)
        faulthandler.enable(self._output)  # in the log, the runtime's threads would garble a crash's stack
        self._requests: queue.SimpleQueue[protocol.Work] = queue.SimpleQueue()
        self._arrived = threading.Event()
        self._cancelled_id = 0
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self) -> protocol.Work:
        return self._requests.get()

    def stays_quiet(self, wait_s: float) -> bool:
        """Wait this long, and return whether no request has arrived."""
        self._arrived.clear()
        return self._requests.empty() and not self._arrived.wait(wait_s)

    def is_cancelled(self, request_id: int) -> bool:
        return self._cancelled_id == request_id

    def send(self, response: protocol.Response) -> None:
        self._output.write(protocol.encode(response))
        self._output.flush()

    def _read(self) -> None:
        try:
            for line in self._input:
                request = protocol.decode(line)
                if isinstance(request, protocol.Cancel):
                    self._cancelled_id = request.id
                else:
                    self._requests.put(request)
                    self._arrived.set()
        finally:
            os._exit(0)  # there is nothing to save, and the runtime's destructors are known to crash
