"""Download a file of known size and hash, resuming after an interruption.

The data goes to a .part file, which gets its final name only once its hash has been checked.
"""

import hashlib
import time
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from engine.base.errors import UserError
from engine.base.files import publish
from engine.base.progress import Progress, Reporter
from engine.base.retrying import Retries

TIMEOUT_S = 60.0
_MOST_RESTARTS = 3
_REPORT_INTERVAL_S = 0.1


@dataclass(frozen=True)
class Download:
    """A file to download, with the size and the hash that it must have."""

    url: str
    size: int
    sha256: str | None
    git_hash: str | None = None  # used without `sha256`: for a small file, Hugging Face gives only its Git hash
    headers: dict[str, str] = field(default_factory=dict)


class DownloadProgress:
    """Reports the combined progress of several downloads, about ten times a second at most."""

    def __init__(self, label: str, total: int, report: Reporter) -> None:
        self._label, self._total, self.report = label, total, report
        self._reported_at = 0.0
        self.finished_bytes = 0

    def show(self, current_file_bytes: int) -> None:
        done = self.finished_bytes + current_file_bytes
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S or done == self._total:
            self._reported_at = time.monotonic()
            self.report(Progress(self._label, done, self._total, "bytes", "download"))


def fetch(download: Download, target: Path, meter: DownloadProgress) -> None:
    """Download to `target`, unless the right file is there. An HTTP error is raised once retrying has not helped."""
    if target.exists() and not matches(target, download):
        target.unlink()
    if not target.exists():
        part = target.with_name(f"{target.name}.part")
        for _ in range(2 if part.exists() else 1):  # what was there may be damaged, or of another revision
            _complete(download, part, meter)
            if matches(part, download):
                break
            part.unlink()
        else:
            raise UserError(
                f"{target.name} arrived damaged: its hash is not the expected one. It was deleted. "
                "Try again; if this repeats, a proxy or a virus scanner is changing the download."
            )
        publish(part, target)
    meter.finished_bytes += download.size
    meter.show(0)


def client() -> httpx2.Client:
    """Return an HTTP client that uses the proxy which the environment names, or raise a UserError if it cannot."""
    try:
        return httpx2.Client(timeout=TIMEOUT_S, follow_redirects=True)
    except (ValueError, httpx2.InvalidURL) as error:  # its message would show the proxy's password
        raise UserError(
            "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used. Its address must start with http://, "
            "https://, socks5:// or socks5h://. Correct that variable, or unset it."
        ) from error


def _complete(download: Download, part: Path, meter: DownloadProgress) -> None:
    """Extend the partial file to its full size. Only getting further than ever before counts as progress."""
    part.touch()
    retries, furthest, restarts = Retries(meter.report), part.stat().st_size, 0

    def attempt() -> None:
        nonlocal furthest, restarts
        try:
            _append(download, part, meter)
            if part.stat().st_size < download.size:
                raise httpx2.ReadError("the server sent only part of the file")
        except _RestartedError as error:
            if (restarts := restarts + 1) == _MOST_RESTARTS:
                raise UserError(
                    f"The connection keeps dropping during {part.stem}, and the server cannot resume a download, so "
                    "each try starts again. Use a steadier connection, or another mirror or proxy."
                ) from error
            raise
        finally:
            if part.stat().st_size > furthest:
                furthest = part.stat().st_size
                retries.reset()

    if furthest < download.size:
        retries.run(attempt)


class _RestartedError(httpx2.ReadError):
    """The connection dropped, after the server had ignored the range that was asked for and started again."""


def _append(download: Download, part: Path, meter: DownloadProgress) -> None:
    have = part.stat().st_size
    headers = {**download.headers, "Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
    with client() as http, http.stream("GET", download.url, headers=headers) as response:
        resumes = response.raise_for_status().status_code == httpx2.codes.PARTIAL_CONTENT
        with part.open("ab" if resumes else "wb") as out:
            try:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    out.flush()  # so that a killed app resumes from here
                    if out.tell() > download.size:
                        return  # the hash check reports it
                    meter.show(out.tell())
            except httpx2.TransportError as error:
                raise _RestartedError(str(error)) if have and not resumes else error from None


def matches(path: Path, download: Download) -> bool:
    """Return whether a file has the size and the hash of a download."""
    if path.stat().st_size != download.size:
        return False
    git_header = b"blob %d\0" % download.size
    digest = hashlib.sha256() if download.sha256 else hashlib.sha1(git_header, usedforsecurity=False)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == (download.sha256 or download.git_hash)
