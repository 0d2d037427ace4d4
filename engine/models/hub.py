"""List and download files of a Hugging Face repository. A download resumes where it stopped, and is checked."""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from engine.errors import UsageError, UserError
from engine.events import Progress, Reporter
from engine.units import format_bytes

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the hub's package is imported

import httpx2
import huggingface_hub as hf
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

_TIMEOUT_S = 60.0
_ATTEMPTS_WITHOUT_PROGRESS = 3
_RETRY_PAUSE_S = 0.5
_REPORT_INTERVAL_S = 0.1
_PART = re.compile(r"\w[\w.+@=, -]*")


@dataclass(frozen=True)
class Address:
    repository: str
    subfolder: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}/{self.subfolder}".rstrip("/")


@dataclass(frozen=True)
class RemoteFile:
    path: PurePosixPath
    size: int
    sha256: str | None  # the hub has this for large files, and git's own hash for the rest
    git_hash: str


def parse_address(text: str) -> Address:
    """Take OWNER/NAME[/SUBFOLDER], or the address of that page in a browser."""
    text, revision = text.strip(), None
    is_url = bool(re.match(r"(https?://)?(huggingface\.co|hf\.co)/|https?://", text))
    path = urlsplit(text if "://" in text else f"//{text}").path if is_url else text
    parts = [unquote(part) for part in path.strip("/").split("/")]
    if len(parts) >= 4 and parts[2] in ("tree", "blob", "resolve"):
        parts, revision = [*parts[:2], *(parts[4:] if parts[2] == "tree" else parts[4:-1])], parts[3]
    if len(parts) < 2 or not all(_PART.fullmatch(part) for part in parts):
        raise UsageError(f"'{text}' is not a Hugging Face repository. Write OWNER/NAME, or paste its address.")
    return Address("/".join(parts[:2]), "/".join(parts[2:]), revision)


class Repository:
    """One commit of a repository, so that all files belong together even if it changes meanwhile."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or hf.constants.ENDPOINT
        api = hf.HfApi(endpoint=self._endpoint)
        with self._explained():
            self.revision = api.model_info(address.repository, revision=address.revision, timeout=_TIMEOUT_S).sha
            entries = list(api.list_repo_tree(address.repository, recursive=True, revision=self.revision))
        self.files = [
            RemoteFile(PurePosixPath(entry.path), entry.size, entry.lfs.sha256 if entry.lfs else None, entry.blob_id)
            for entry in entries
            if isinstance(entry, hf.RepoFile) and all(_PART.fullmatch(part) for part in entry.path.split("/"))
        ]

    def files_in(self, subfolder: str) -> list[RemoteFile]:
        return [file for file in self.files if file.path.parent == PurePosixPath(subfolder)]

    def download(self, files: list[RemoteFile], folder: Path, report: Reporter, spare_bytes: int = 0) -> None:
        """Fetch `files` into `folder` by their base names. `spare_bytes` must stay free afterwards."""
        folder.mkdir(parents=True, exist_ok=True)
        total, done = sum(file.size for file in files), 0
        needed = total + spare_bytes - sum(path.stat().st_size for path in folder.iterdir())
        if needed > (free := shutil.disk_usage(folder).free):
            raise UserError(
                f"{self.address} needs {format_bytes(needed)} of disk space, and {format_bytes(free)} is free in "
                f"{folder}. Free some space, or set DMLCHAT_HOME to a folder on another drive."
            )
        label, reported_at = f"Downloading {self.address.repository.split('/')[1]}", 0.0

        def on_bytes(count: int) -> None:
            nonlocal reported_at
            if time.monotonic() - reported_at > _REPORT_INTERVAL_S or done + count == total:
                reported_at = time.monotonic()
                report(Progress(label, done + count, total, "bytes"))

        for file in files:
            target = folder / file.path.name
            if not target.exists():
                with self._explained():
                    self._fetch(file, target, on_bytes)
            done += file.size

    def _fetch(self, file: RemoteFile, target: Path, on_bytes: Callable[[int], None]) -> None:
        part = target.with_name(f"{target.name}.part")
        part.touch()
        failures = 0
        while (have := part.stat().st_size) < file.size:
            try:
                self._append(file, part, on_bytes)
                if part.stat().st_size <= have:
                    raise httpx2.ReadError("the server sent no more data")
            except httpx2.TransportError:
                failures = 0 if part.stat().st_size > have else failures + 1
                if failures == _ATTEMPTS_WITHOUT_PROGRESS:
                    raise
                time.sleep(_RETRY_PAUSE_S)
        if not _matches(part, file):
            part.unlink()
            raise UserError(
                f"{file.path} arrived damaged: its hash is not the one that the hub lists. It was deleted. "
                "Try again; if this repeats, a proxy or a virus scanner is changing the download."
            )
        part.replace(target)

    def _append(self, file: RemoteFile, part: Path, on_bytes: Callable[[int], None]) -> None:
        url = hf.hf_hub_url(self.address.repository, str(file.path), revision=self.revision, endpoint=self._endpoint)
        have = part.stat().st_size
        headers = {**build_hf_headers(), "Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
        with hf.get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_S) as response:
            hf_raise_for_status(response)
            resumes = response.status_code == httpx2.codes.PARTIAL_CONTENT
            with part.open("ab" if resumes else "wb") as out:
                for chunk in response.iter_bytes():
                    out.write(chunk)
                    if out.tell() > file.size:
                        return  # the hash check reports it
                    on_bytes(out.tell())

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        name = self.address.repository
        try:
            yield
        except GatedRepoError as error:
            raise UserError(
                f"{name} is gated. Accept its terms at {self._endpoint}/{name}, then set HF_TOKEN to your access token."
            ) from error
        except HfHubHTTPError as error:
            status = error.response.status_code
            if isinstance(error, RepositoryNotFoundError) or status in (401, 404):
                message = f"{self.address} was not found. Check the spelling; for a private repository, set HF_TOKEN."
            elif status == 429:
                message = "The hub is limiting your requests. Wait a few minutes, or set HF_TOKEN, and try again."
            elif status == 403:
                message = f"The hub refused access to {name} (403). Check HF_TOKEN and your network's rules."
            else:
                message = f"The hub answered with error {status} for {name}. Try again later; the download resumes."
            raise UserError(message) from error
        except (httpx2.RequestError, hf.errors.OfflineModeIsEnabled) as error:
            raise UserError(
                f"Cannot reach {self._endpoint} ({error}). You may be offline: check the connection and any proxy, "
                "then try again. The download resumes where it stopped."
            ) from error
        except hf.errors.HFValidationError as error:
            raise UsageError(f"'{name}' is not a valid repository name. Write OWNER/NAME.") from error
        except (ValueError, KeyError) as error:
            raise UserError(
                f"{self._endpoint} did not answer like a model hub. Check HF_ENDPOINT, or sign in to the network."
            ) from error


def _matches(path: Path, file: RemoteFile) -> bool:
    digest = hashlib.sha256() if file.sha256 else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: digest).hexdigest() == (file.sha256 or file.git_hash)
