"""List and download files of a Hugging Face repository."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from engine.base.download import TIMEOUT_S, Download, DownloadProgress, fetch, require_space
from engine.base.errors import UsageError, UserError
from engine.events import Reporter

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read when the hub's package is imported

import httpx2
import huggingface_hub as hf
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

_PART = re.compile(r"\w[\w.+@=, -]*")  # one part of a path that is safe to use as a name on the disk


@dataclass(frozen=True)
class Address:
    """A place on the hub: a repository as OWNER/NAME, and optionally a folder and a revision in it."""

    repository: str
    subfolder: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repository}/{self.subfolder}".rstrip("/")


@dataclass(frozen=True)
class RemoteFile:
    """A file in a repository, with the size and the hashes that its download is checked against."""

    path: PurePosixPath
    size: int
    sha256: str | None  # the hub has this for large files, and git's own hash for the rest
    git_hash: str


def parse_address(text: str) -> Address:
    """Parse OWNER/NAME[/SUBFOLDER], or the URL that a browser shows for that page."""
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
    """The files of a repository on the hub. Creating one fetches their list.

    It is pinned to one commit, so that all files belong together even if the repository changes meanwhile.
    """

    def __init__(self, address: Address) -> None:
        self.address = address
        self._endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or hf.constants.ENDPOINT
        api = hf.HfApi(endpoint=self._endpoint)
        with self._explained():
            self.revision = api.model_info(address.repository, revision=address.revision, timeout=TIMEOUT_S).sha
            entries = list(api.list_repo_tree(address.repository, recursive=True, revision=self.revision))
        self.files = [
            RemoteFile(PurePosixPath(entry.path), entry.size, entry.lfs.sha256 if entry.lfs else None, entry.blob_id)
            for entry in entries
            if isinstance(entry, hf.RepoFile) and all(_PART.fullmatch(part) for part in entry.path.split("/"))
        ]

    @property
    def key(self) -> str:
        """A name for the folder of unfinished downloads. It is the same for the same commit, so they can resume."""
        return hashlib.sha256(f"{self.address}@{self.revision}".encode()).hexdigest()[:16]

    def files_in(self, subfolder: str) -> list[RemoteFile]:
        """Return the files that lie directly in `subfolder`, which is empty for the repository's top."""
        return [file for file in self.files if file.path.parent == PurePosixPath(subfolder)]

    def download(self, files: list[RemoteFile], folder: Path, report: Reporter, spare_bytes: int = 0) -> None:
        """Download `files` into `folder`, without their subfolders. `spare_bytes` of the disk must stay free."""
        folder.mkdir(parents=True, exist_ok=True)
        total = sum(file.size for file in files)
        require_space(folder, total + spare_bytes, self.address)
        meter = DownloadProgress(f"Downloading {self.address.repository.split('/')[1]}", total, report)
        for file in files:
            url = hf.hf_hub_url(
                self.address.repository, str(file.path), revision=self.revision, endpoint=self._endpoint
            )
            download = Download(url, file.size, file.sha256, file.git_hash, build_hf_headers())
            with self._explained():
                fetch(download, folder / file.path.name, meter, hf_raise_for_status)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the errors of the hub and the network into UserErrors that give a cause and a next step."""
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
