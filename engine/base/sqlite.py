"""A SQLite connection that lets go of its file when it is closed."""

import functools
import sqlite3
import weakref
from typing import Any


class Connection(sqlite3.Connection):
    """Closes its cursors with itself. Pass it to `sqlite3.connect` as the `factory`.

    SQLite keeps a file open for as long as a half-read query lives, as one does in the traceback of an error. Windows
    could then neither rename nor delete a damaged file.
    """

    @functools.cached_property
    def _cursors(self) -> weakref.WeakSet[sqlite3.Cursor]:
        return weakref.WeakSet()

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        self._cursors.add(cursor := self.cursor())
        return cursor.execute(sql, parameters)

    def close(self) -> None:
        while self._cursors:
            self._cursors.pop().close()
        super().close()
