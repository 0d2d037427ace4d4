"""Read a document in a process of its own, within limits of time and memory."""

import contextlib
import faulthandler
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

from engine.base.errors import UserError

Kind = Literal["pdf", "office", "page"]
TIME_LIMIT_S = 60.0
_MEMORY_LIMIT_BYTES = 4 * 2**30
_START = f"import sys; sys.path.insert(0, sys.argv[1]); import {__name__} as child; child.serve()"
_ROOT = Path(__file__).parents[3]


def document_text(kind: Kind, data: bytes, name: str, most_pages: int, most_characters: int) -> str:
    """Return a document's text, which ends soon after `most_characters`, or raise a UserError that says why not."""
    request = json.dumps([kind, name, most_pages, most_characters, TIME_LIMIT_S]).encode()
    try:
        done = subprocess.run(
            [sys.executable, "-E", "-P", "-c", _START, str(_ROOT)],
            input=request + b"\n" + data,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=TIME_LIMIT_S,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    except subprocess.TimeoutExpired:
        raise UserError(
            f"{name} took over {TIME_LIMIT_S:g} seconds to read, the limit. Save it again, or attach a part of it."
        ) from None
    if done.returncode:
        raise UserError(f"{name} is damaged, or needs too much memory. Save it again, or attach a part of it.")
    text, problem = json.loads(done.stdout)
    if problem:
        raise UserError(problem)
    return str(text)


def serve() -> None:
    """Be the child process: read one document from standard input, and write its text or its problem."""
    kind, name, most_pages, most_characters, limit_s = json.loads(sys.stdin.buffer.readline())
    faulthandler.dump_traceback_later(limit_s + 1, exit=True)  # in case that the app has died meanwhile
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            answer = _read(kind, sys.stdin.buffer.read(), name, most_pages, most_characters)[: 2 * most_characters], ""
    except UserError as error:
        answer = "", str(error)
    print(json.dumps(answer))


def _read(kind: Kind, data: bytes, name: str, most_pages: int, most_characters: int) -> str:
    """Each reader is slow to import, so only the one that is needed is."""
    if kind == "pdf":
        from engine.prompt.documents.pdf import pdf_text

        return pdf_text(data, name, most_pages, most_characters)
    if kind == "office":
        from engine.prompt.documents.office import office_text

        return office_text(data, name, most_characters)
    from engine.prompt.documents.web_page import page_text

    return page_text(data.decode())
