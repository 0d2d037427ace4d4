"""Download a file of known size and hash, resuming after an interruption.

The data goes to a .part file, which gets its final name only once its hash has been checked.
"""

import hashlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from engine.base.errors import UserError
from engine.base.files import publish
from engine.base.progress import Progress, Reporter
from engine.base.units import format_bytes

TIMEOUT_S = 60.0
_ATTEMPTS_WITHOUT_PROGRESS = 3
_RETRY_PAUSE_S = 0.5
_REPORT_INTERVAL_S = 0.1

StatusCheck = Callable[[httpx2.Response], object]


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
        self._label, self._total, self._report = label, total, report
        self._reported_at = 0.0
        self.finished_bytes = 0

    def show(self, current_file_bytes: int) -> None:
        done = self.finished_bytes + current_file_bytes
        if time.monotonic() - self._reported_at > _REPORT_INTERVAL_S or done == self._total:
            self._reported_at = time.monotonic()
            self._report(Progress(self._label, done, self._total, "bytes"))


def require_space(folder: Path, size: int, what: object) -> None:
    """Raise a UserError unless `folder` has room to grow to `size` bytes, counting the files that it already holds."""
    needed, free = size - sum(path.stat().st_size for path in folder.iterdir()), shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"{what} needs {format_bytes(needed)} of disk space, and {format_bytes(free)} is free in {folder}. "
            "Free some space, or set DMLCHAT_HOME to a folder on another drive."
        )


def fetch(
    download: Download, target: Path, meter: DownloadProgress, check: StatusCheck = httpx2.Response.raise_for_status
) -> None:
    """Download to `target`, unless that exists. `check` sees each HTTP response, and raises if its status is bad."""
    if not target.exists():
        part = target.with_name(f"{target.name}.part")
        _complete(download, part, meter, check)
        if not _matches(part, download):
            part.unlink()
            raise UserError(
                f"{target.name} arrived damaged: its hash is not the expected one. It was deleted. "
                "Try again; if this repeats, a proxy or a virus scanner is changing the download."
            )
        publish(part, target)
    meter.finished_bytes += download.size


def _complete(download: Download, part: Path, meter: DownloadProgress, check: StatusCheck) -> None:
    """Extend the partial file to its full size. Give up after several attempts in a row that add nothing."""
    part.touch()
    failures = 0
    while (have := part.stat().st_size) < download.size:
        try:
            _append(download, part, meter, check)
            if part.stat().st_size <= have:
                raise httpx2.ReadError("the server sent no more data")
        except httpx2.TransportError:
            failures = 0 if part.stat().st_size > have else failures + 1
            if failures == _ATTEMPTS_WITHOUT_PROGRESS:
                raise
            time.sleep(_RETRY_PAUSE_S)


def _append(download: Download, part: Path, meter: DownloadProgress, check: StatusCheck) -> None:
    have = part.stat().st_size
    headers = {**download.headers, "Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
    with httpx2.stream("GET", download.url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True) as response:
        check(response)
        with part.open("ab" if response.status_code == httpx2.codes.PARTIAL_CONTENT else "wb") as out:
            for chunk in response.iter_bytes():
                out.write(chunk)
                out.flush()  # so that a killed app resumes from here
                if out.tell() > download.size:
                    return  # the hash check reports it
                meter.show(out.tell())


def _matches(path: Path, download: Download) -> bool:
    git_header = b"blob %d\0" % download.size
    digest = hashlib.sha256() if download.sha256 else hashlib.sha1(git_header, usedforsecurity=False)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == (download.sha256 or download.git_hash)
