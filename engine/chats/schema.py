"""The tables of the history, as the numbered migrations that build them.

To change the format, add a function to the end of MIGRATIONS. Never edit one that has been released.
"""

import sqlite3

TABLES = {"chats", "turns", "notes", "title_words", "turn_words"}
_LONGEST_STRUCTURE_BYTES = 1000  # about 500 levels, of the 2,000 that FTS5 accepts


def _create_tables(db: sqlite3.Connection) -> None:
    """Format 1."""
    for statement in (
        """CREATE TABLE IF NOT EXISTS chats (
            number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, title TEXT NOT NULL, created REAL NOT NULL,
            updated REAL NOT NULL, pinned INTEGER NOT NULL, settings TEXT NOT NULL, leaf TEXT)""",
        "CREATE INDEX IF NOT EXISTS chats_in_order ON chats (pinned, updated)",
        # `writer` names the process that has yet to finish the turn.
        """CREATE TABLE IF NOT EXISTS turns (
            number INTEGER PRIMARY KEY, chat TEXT NOT NULL, id TEXT NOT NULL, writer TEXT, json TEXT NOT NULL,
            UNIQUE (chat, id))""",
        "CREATE INDEX IF NOT EXISTS unfinished_turns ON turns (writer) WHERE writer IS NOT NULL",
        """CREATE TABLE IF NOT EXISTS notes (
            kind TEXT NOT NULL, name TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, name))""",
        # The search indexes. Each row has the number of its chat or its turn.
        "CREATE VIRTUAL TABLE IF NOT EXISTS title_words USING fts5 (words, tokenize = ascii, columnsize = 0)",
        """CREATE VIRTUAL TABLE IF NOT EXISTS turn_words
            USING fts5 (words, tokenize = ascii, columnsize = 0, prefix = '1 2 3')""",
    ):
        db.execute(statement)


def purge_deleted_words(db: sqlite3.Connection) -> None:
    """Format 2, in which the search indexes hold no word of a deleted chat. FTS5 keeps those until it merges an index.

    The new number also keeps the first release out, which would take a later release's option for damage.
    """
    for index in "title_words", "turn_words":
        db.execute(f"INSERT INTO {index} ({index}) VALUES ('optimize')")
        # That merge is quick, but has two faults, which show in FTS5's structure record. It drops deleted words only if
        # it ends on the index's last level, and else leaves that level empty, as two zero bytes. And in older releases
        # of SQLite each merge adds levels, until the index counts as damaged. The slower rebuild mends both.
        (structure,) = db.execute(f"SELECT block FROM {index}_data WHERE id = 10").fetchone()
        if structure.endswith(b"\0\0") or len(structure) > _LONGEST_STRUCTURE_BYTES:
            db.execute(f"INSERT INTO {index} ({index}) VALUES ('rebuild')")


def _add_folders_and_trash(db: sqlite3.Connection) -> None:
    """Format 3. `trashed` is the time at which a chat was moved to the trash."""
    db.execute("ALTER TABLE chats ADD COLUMN folder TEXT NOT NULL DEFAULT ''")
    db.execute("ALTER TABLE chats ADD COLUMN trashed REAL")
    db.execute("CREATE INDEX chats_in_folders ON chats (folder) WHERE folder != ''")
    db.execute("CREATE INDEX chats_in_trash ON chats (trashed) WHERE trashed IS NOT NULL")


MIGRATIONS = (_create_tables, purge_deleted_words, _add_folders_and_trash)
HISTORY_VERSION = len(MIGRATIONS)
