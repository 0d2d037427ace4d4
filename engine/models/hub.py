"""List and download files of a Hugging Face repository."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated
from urllib.parse import parse_qs, quote, unquote, urlsplit

import httpx2
import msgspec
from huggingface_hub import constants

import engine
from engine.base.download import Download, DownloadProgress, client, fetch
from engine.base.errors import UsageError, UserError
from engine.base.files import JSON_LIMIT_BYTES, require_space
from engine.base.progress import Progress, Reporter
from engine.base.retrying import Retries
from engine.models.gguf.files import has_gguf_name
from engine.models.hub_token import token_in_use
from engine.models.names import POOLING_NAME

LISTING_TIMEOUT_S = 20.0
_FIRST_CONTACT_S = 3.0  # a user who is offline should hear so at once
_MOST_PAGES = 100
_TOKEN_REFUSED = "The hub refused your access token (HF_TOKEN, the window's, or that of 'hf auth login')"
_GIVE_A_TOKEN = "give your access token in Models → Search, or as HF_TOKEN"
_PART = re.compile(r"\w[\w.+@=, -]*")  # one part of a path that is safe to use as a name on the disk


class HubError(UserError):
    """The hub cannot be reached, or it refused a request."""


@dataclass(frozen=True)
class Address:
    """A place on the hub: a repository as OWNER/NAME, and optionally a folder or a GGUF file, and a revision."""

    repository: str
    subfolder: str = ""
    revision: str | None = None
    quantisation: str | None = None  # which stands for the GGUF file that has it

    def __str__(self) -> str:
        return f"{self.repository}/{self.subfolder}".rstrip("/")


@dataclass(frozen=True)
class RemoteFile:
    """A file in a repository, with the size and the hashes that its download is checked against."""

    path: PurePosixPath
    size: int
    sha256: str | None  # the hub has this for large files, and git's own hash for the rest
    git_hash: str

    @property
    def saved_name(self) -> str:
        """Its name in a download, which has no subfolders."""
        return POOLING_NAME if self.path.match("*_Pooling/config.json") else self.path.name


def parse_address(text: str) -> Address:
    """Parse OWNER/NAME[/SUBFOLDER or /FILE.gguf], OWNER/NAME:QUANTISATION, or the URL of such a page."""
    text, revision = text.strip(), None
    is_url = bool(re.match(r"(https?://)?(huggingface\.co|hf\.co)/|https?://", text))
    no_address = UsageError(f"'{text}' is not a Hugging Face repository. Write OWNER/NAME, or paste its address.")
    try:
        url = urlsplit(text if "://" in text else f"//{text}") if is_url else None
    except ValueError:  # such as a bracket in the host's name
        raise no_address from None
    path, _, quantisation = (url.path if url else text).partition(":")
    parts = [unquote(part) for part in path.strip("/").split("/")]
    if url and len(parts) == 2:  # a model's page, with the details of one file open
        parts += [part for file in parse_qs(url.query).get("show_file_info", [])[:1] for part in file.split("/")]
    if len(parts) >= 4 and parts[2] in ("tree", "blob", "resolve"):
        place = parts[4:] if parts[2] == "tree" or has_gguf_name(parts[-1]) else parts[4:-1]
        parts, revision = [*parts[:2], *place], parts[3]
    if len(parts) < 2 or not all(_PART.fullmatch(part) for part in [*parts, quantisation or "none"]):
        raise no_address
    return Address("/".join(parts[:2]), "/".join(parts[2:]), revision, quantisation or None)


class _Commit(msgspec.Struct):
    sha: Annotated[str, msgspec.Meta(pattern=r"^\w+$")]


class _Large(msgspec.Struct):
    oid: str


class _Listed(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    lfs: _Large | None = None


class Hub:
    """A connection to the hub. `subject` is what its errors say was asked for."""

    def __init__(self, subject: Address | str, report: Reporter = lambda _: None) -> None:
        self.subject, self._report = subject, report
        self.endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT
        self._token, self._token_was_refused = token_in_use(), False
        if constants.HF_HUB_OFFLINE:
            raise UserError("HF_HUB_OFFLINE is set, so nothing is downloaded. Unset it, and try again.")

    def first_get(self, url: str) -> httpx2.Response:
        """Make the first request, which gives up soon if the hub cannot be reached, and drops a refused token."""
        ask, retries = functools.partial(self._get_once, url), Retries(self._report, _FIRST_CONTACT_S)
        try:
            return retries.run(ask)
        except (httpx2.HTTPStatusError, httpx2.LocalProtocolError, UnicodeError) as error:
            if not self._token or (isinstance(error, httpx2.HTTPStatusError) and error.response.status_code != 401):
                raise
        self._token, self._token_was_refused = None, True
        response = retries.run(ask)
        self._report(Progress(f"{_TOKEN_REFUSED}, so it was not used. Renew it, or remove it.", is_notice=True))
        return response

    def get(self, url: str) -> httpx2.Response:
        return Retries(self._report).run(functools.partial(self._get_once, url))

    def get_range(self, url: str, start: int, length: int) -> bytes:
        """Return a part of a file. A server that ignores the range is read from the start, and cut off after it."""

        def attempt() -> bytes:
            headers = self.headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
            with client() as http, http.stream("GET", url, headers=headers, timeout=LISTING_TIMEOUT_S) as response:
                skipped = 0 if response.raise_for_status().status_code == httpx2.codes.PARTIAL_CONTENT else start
                data = bytearray()
                for chunk in response.iter_bytes():
                    data += chunk
                    if len(data) >= skipped + length:
                        return bytes(data[skipped : skipped + length])
            raise httpx2.ReadError("the server sent only part of the file")

        with self.explained():
            return Retries(self._report).run(attempt)

    def headers(self) -> dict[str, str]:
        token = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        return {"User-Agent": f"dmlchat/{engine.__version__}", **token}

    def _get_once(self, url: str) -> httpx2.Response:
        with client() as http:
            return http.get(url, headers=self.headers(), timeout=LISTING_TIMEOUT_S).raise_for_status()

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn the errors of the hub and the network into UserErrors that give a cause and a next step."""
        try:
            yield
        except httpx2.HTTPStatusError as error:
            raise HubError(self._refusal(error.response)) from error
        except (httpx2.RequestError, httpx2.InvalidURL) as error:
            raise HubError(
                f"Cannot reach {self.endpoint} ({error}). You may be offline: check the connection and any proxy, "
                "then try again. The download resumes where it stopped."
            ) from error
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise HubError(
                f"{self.endpoint} did not answer like a model hub. Check HF_ENDPOINT, or sign in to the network."
            ) from error

    def _refusal(self, response: httpx2.Response) -> str:
        address, status, code = self.subject, response.status_code, response.headers.get("X-Error-Code")
        name = address.repository if isinstance(address, Address) else address
        if status in (401, 403, 404) and self._token_was_refused:
            return f"{_TOKEN_REFUSED}, and {name} cannot be read without one. Renew the token, and check the spelling."
        if code == "GatedRepo":
            return f"{name} is gated. Accept its terms at {self.endpoint}/{name}, then {_GIVE_A_TOKEN}."
        if code == "RevisionNotFound" and isinstance(address, Address):
            return f"{name} has no revision {address.revision}. Check the address, or pull the latest one."
        if status in (401, 404):
            return f"{address} was not found. Check the spelling; for a private repository, {_GIVE_A_TOKEN}."
        if status == 429:
            return f"The hub is limiting your requests. Try again in a few minutes, or {_GIVE_A_TOKEN}."
        if status == 403:
            return f"The hub refused access to {name} (403). Check your access token, and your network's rules."
        return f"The hub answered with error {status} for {name}. Try again later; the download resumes."


class Repository:
    """The files of a repository on the hub. Creating one fetches their list.

    It is pinned to one commit, so that all files belong together even if the repository changes meanwhile.
    """

    def __init__(self, address: Address, report: Reporter = lambda _: None) -> None:
        self.address, self._hub = address, Hub(address, report)
        self._api = f"{self._hub.endpoint}/api/models/{address.repository}"
        report(Progress(f"Looking up {address.repository}"))
        with self._hub.explained():
            revision = f"/revision/{quote(address.revision, safe='')}" if address.revision else ""
            self.revision = msgspec.json.decode(self._hub.first_get(self._api + revision).content, type=_Commit).sha
            self.files = list(self._list())

    def files_in(self, subfolder: str) -> list[RemoteFile]:
        """Return the files that lie directly in `subfolder`, which is empty for the repository's top."""
        return [file for file in self.files if file.path.parent == PurePosixPath(subfolder)]

    def read(self, file: RemoteFile) -> bytes:
        """Return the content of a small file, such as a configuration, without saving it."""
        with self._hub.explained():
            return self._hub.get(self._url_of(file)).content if file.size <= JSON_LIMIT_BYTES else b""

    def read_range(self, file: RemoteFile, start: int, length: int) -> bytes:
        return self._hub.get_range(self._url_of(file), start, length)

    def download(self, files: list[RemoteFile], folder: Path, report: Reporter, spare_bytes: int = 0) -> None:
        """Download `files` into `folder`, without their subfolders. `spare_bytes` of the disk must stay free."""
        folder.mkdir(parents=True, exist_ok=True)
        total = sum(file.size for file in files)
        require_space(folder, total + spare_bytes, self.address)
        meter = DownloadProgress(f"Downloading {self.address.repository.split('/')[1]}", total, report)
        for file in files:
            download = Download(self._url_of(file), file.size, file.sha256, file.git_hash, self._hub.headers())
            with self._hub.explained():
                fetch(download, folder / file.saved_name, meter)

    def _list(self) -> Iterator[RemoteFile]:
        url = f"{self._api}/tree/{self.revision}?recursive=true"
        for _ in range(_MOST_PAGES):
            response = self._hub.get(url)
            for each in msgspec.json.decode(response.content, type=list[_Listed]):
                if each.type == "file" and all(_PART.fullmatch(part) for part in each.path.split("/")):
                    yield RemoteFile(PurePosixPath(each.path), each.size, each.lfs.oid if each.lfs else None, each.oid)
            if "next" not in response.links:
                return
            # Only the query is taken, so that the token goes to no other host than the one that the user chose.
            url = f"{url.partition('?')[0]}?{urlsplit(response.links['next']['url']).query}"
        raise UserError(
            f"{self.address.repository} has too many files to list. Download the model, and add its folder."
        )

    def _url_of(self, file: RemoteFile) -> str:
        return f"{self._hub.endpoint}/{self.address.repository}/resolve/{self.revision}/{quote(str(file.path))}"
