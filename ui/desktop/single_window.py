"""Keep to one window for each data folder, as two would overwrite each other's drafts.

The first start holds a lock file, and listens on a local socket (on Windows, a named pipe) that only its user can
reach. A later start connects, which asks the first to come to the front.
"""

import contextlib
import ctypes
import hashlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QLockFile, QObject, Qt
from PySide6.QtNetwork import QLocalServer, QLocalSocket
from PySide6.QtWidgets import QWidget

from engine.base import UserError

ANSWER_TIMEOUT_S = 20.0
_ONE_TRY_MS = 100
_STALE_AFTER_MS = 2000  # Qt then tries to take over the lock, which the system refuses while its holder lives
_ANY_PROCESS = -1


class SingleWindow(QObject):
    def __init__(self, home: Path) -> None:
        super().__init__()
        self._home, self._lock = home, QLockFile(str(home / "window.lock"))
        self._lock.setStaleLockTime(_STALE_AFTER_MS)
        self._address = home / "window.address"  # a socket's full path depends on TMPDIR, which may differ by start
        self._server = QLocalServer(self)
        self._server.setSocketOptions(QLocalServer.SocketOption.UserAccessOption)

    def claim(self) -> bool:
        """Return True if this start is to open the window, and False if an open one has come to the front.

        A window that is just opening or closing does neither, so this waits for it. Call it before the loop runs.
        """
        deadline_s = time.monotonic() + ANSWER_TIMEOUT_S
        with contextlib.suppress(OSError):  # which the window explains
            self._home.mkdir(parents=True, exist_ok=True)
        while time.monotonic() < deadline_s:
            if self._lock.tryLock(0):
                self._listen()
                return True
            if self._lock.error() != QLockFile.LockError.LockFailedError or not os.access(self._home, os.W_OK):
                return True  # where no file can be written, no draft can be overwritten
            if self._ask(deadline_s):
                return False
            time.sleep(_ONE_TRY_MS / 1000)
        raise UserError(
            f"DML Chat is already running with the data folder {self._home}, but does not answer. "
            "Wait for it to finish or end it, then start it again."
        )

    def start_answering(self, on_started_again: Callable[[], None]) -> None:
        """Call this once the window exists. Starts that came before it have waited, and are answered now."""
        self._server.newConnection.connect(lambda: self._answer(on_started_again))
        self._answer(on_started_again)

    def stop_answering(self) -> None:
        """Have later starts wait for `release`, as the window has been closed."""
        self._server.close()

    def release(self) -> None:
        self._lock.unlock()

    def _listen(self) -> None:
        name = f"dmlchat-{hashlib.sha256(os.fsencode(self._home.resolve())).hexdigest()[:16]}"
        QLocalServer.removeServer(name)  # the socket of a window that was killed
        self._server.listen(name)
        with contextlib.suppress(OSError):  # the window has to open on a full disk too
            self._address.write_bytes(os.fsencode(self._server.fullServerName()))

    def _ask(self, deadline_s: float) -> bool:
        """Ask the open window to come to the front, and return whether it has."""
        if sys.platform == "win32":  # only the process that the user has just started may pass on the focus
            ctypes.windll.user32.AllowSetForegroundWindow(_ANY_PROCESS)
        socket = QLocalSocket()
        with contextlib.suppress(OSError):
            socket.connectToServer(os.fsdecode(self._address.read_bytes()))
        left_ms = max(int(1000 * (deadline_s - time.monotonic())), _ONE_TRY_MS)
        is_connected = socket.waitForConnected(_ONE_TRY_MS)
        return is_connected and (socket.bytesAvailable() > 0 or socket.waitForReadyRead(left_ms))

    def _answer(self, on_started_again: Callable[[], None]) -> None:
        while socket := self._server.nextPendingConnection():
            on_started_again()
            socket.disconnected.connect(socket.deleteLater)
            socket.write(b"\n")
            socket.flush()


def bring_to_front(window: QWidget) -> None:
    window.setWindowState(window.windowState() & ~Qt.WindowState.WindowMinimized)
    window.show()  # it may have been in the tray
    window.raise_()
    window.activateWindow()
