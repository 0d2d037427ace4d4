"""Read documents in a process of their own, within limits of time and memory."""

import contextlib
import faulthandler
import json
import subprocess
import sys
import threading
from typing import Literal, Self

from engine.base.children import private_pipes, serving_script, start_child
from engine.base.errors import UserError

Kind = Literal["pdf", "office", "page"]
TIME_LIMIT_S = 60.0
_MEMORY_LIMIT_BYTES = 4 * 2**30
_START = serving_script(__name__)


class DocumentReader:
    """Reads one document after another. Its process starts with the first, and again after one that ended it."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def text_of(self, kind: Kind, data: bytes, name: str, most_pages: int, most_characters: int) -> str:
        """Return a document's text, which ends soon after `most_characters`, or raise a UserError that says why not.

        If the document has pages or slides, a form feed ends each.
        """
        child = self._child = self._child or start_child(_START)
        assert child.stdin and child.stdout
        request = json.dumps([kind, name, len(data), most_pages, most_characters, TIME_LIMIT_S]).encode()
        answer, deadline = b"", threading.Timer(TIME_LIMIT_S, child.kill)
        deadline.daemon = True
        deadline.start()
        try:
            with contextlib.suppress(OSError):
                child.stdin.write(request + b"\n" + data)
                child.stdin.flush()
                answer = child.stdout.readline()
            if not answer.endswith(b"\n"):
                is_late = deadline.finished.wait(0.1)
                self._end()
                slow = f"took over {TIME_LIMIT_S:g} seconds to read, the limit"
                cause = slow if is_late else "is damaged, or needs too much memory"
                raise UserError(f"{name} {cause}. Save it again, or use a part of it.")
        finally:
            deadline.cancel()
        text, problem = json.loads(answer)
        if problem:
            raise UserError(problem)
        return str(text)

    def _end(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(OSError), child:  # which closes its pipes, and waits for it
                child.kill()


def serve() -> None:
    """Be the child process: read documents from the app, and answer each with its text or its problem."""
    requests, answers = private_pipes()
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT_BYTES, _MEMORY_LIMIT_BYTES))
    for line in requests:
        kind, name, size, most_pages, most_characters, limit_s = json.loads(line)
        faulthandler.dump_traceback_later(limit_s + 1, exit=True, file=1)  # in case the app has died meanwhile
        try:
            answer = _read(kind, requests.read(size), name, most_pages, most_characters)[: 2 * most_characters], ""
        except UserError as error:
            answer = "", str(error)
        faulthandler.cancel_dump_traceback_later()
        answers.write(json.dumps(answer).encode() + b"\n")
        answers.flush()


def _read(kind: Kind, data: bytes, name: str, most_pages: int, most_characters: int) -> str:
    """Return a document's text. The readers are slow to import, so only the one for this kind is imported."""
    if kind == "pdf":
        from engine.prompt.documents.pdf import pdf_text

        return pdf_text(data, name, most_pages, most_characters)
    if kind == "office":
        from engine.prompt.documents.office import office_text

        return office_text(data, name, most_characters)
    from engine.prompt.documents.web_page import page_text

    return page_text(data.decode())
