"""The tool servers that the user has added, and the tools that need no approval. Its methods wait for the disk."""

import contextlib
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from engine.base.errors import UsageError, UserError
from engine.base.files import lock_for, write_json
from engine.base.formats import JsonFormat

TOOLS_VERSION = 1
USUAL_TIMEOUT_S, LONGEST_TIMEOUT_S = 120, 24 * 60 * 60
_NAME = re.compile(r"\w[\w .@/+:-]{0,99}")


class Server(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to reach one MCP server: by a `command` that starts it, or at a `url`."""

    name: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    is_sse: bool = False  # it speaks the protocol's earlier form of HTTP
    timeout_s: Annotated[float, msgspec.Meta(gt=0, le=LONGEST_TIMEOUT_S)] = USUAL_TIMEOUT_S  # for one call
    always_allowed: tuple[str, ...] = ()  # the tools whose calls need no approval
    tools: tuple[str, ...] = ()  # those that it had when it was last started

    @property
    def launch(self) -> object:
        """All that decides which program answers. An approval lasts only while this stays the same."""
        return self.command, self.env, self.cwd, self.url, self.headers, self.is_sse


class _Saved(msgspec.Struct, kw_only=True):
    version: int = TOOLS_VERSION
    servers: list[Server] = []


_FORMAT = JsonFormat(_Saved, TOOLS_VERSION)


def require_sound(server: Server) -> None:
    """Raise a UsageError if a server could never be reached."""
    if not _NAME.fullmatch(server.name):
        raise UsageError(f"{server.name[:100]!r} cannot name a tool server. Use up to 100 letters, digits and dashes.")
    if bool(server.command and server.command[0]) == bool(server.url):
        raise UsageError(f"{server.name} needs either a command or an address. Give one of them.")
    if server.url and not _is_web_address(server.url):
        raise UsageError(f"The address of {server.name} has to start with http:// or https://. Correct it.")
    try:
        msgspec.json.decode(msgspec.json.encode(server), type=Server)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"A setting of {server.name} is not valid: {error}. Correct it.") from error


def can_be_found(server: Server) -> bool:
    """Return False if a server's program is certainly missing."""
    program = server.command[0] if server.command else ""
    is_elsewhere = not program or "${" in program or "PATH" in map(str.upper, server.env)
    return is_elsewhere or bool(shutil.which(program) or shutil.which(str(Path(server.cwd or "", program))))


def parse_pairs(lines: Iterable[str]) -> dict[str, str]:
    """Return the variables or the headers that are written as NAME=VALUE, or as NAME: VALUE."""
    pairs = [re.split(r"[=:]", line, maxsplit=1) for line in lines if line.strip()]
    if any(len(pair) < 2 or not pair[0].strip() for pair in pairs):
        raise UsageError("A variable or a header lacks its name or its value. Write each as NAME=VALUE.")
    return {name.strip(): value.strip() for name, value in pairs}


def _is_web_address(url: str) -> bool:
    with contextlib.suppress(ValueError):
        return (parts := urlsplit(url)).scheme in ("http", "https") and bool(parts.netloc)
    return False


class Servers:
    def __init__(self, home: Path) -> None:
        self._path = home / "tools.json"

    def all(self) -> list[Server]:
        return _FORMAT.read(self._path).servers if self._path.exists() else []

    def find(self, name: str) -> Server:
        if found := next((each for each in self.all() if each.name.casefold() == name.casefold()), None):
            return found
        raise UserError(f"There is no tool server named {name!r}. See 'dmlchat tools list'.")

    def add(self, server: Server, *, may_replace: bool = False) -> bool:
        """Save a server, and return whether that changed anything. Nothing is started."""
        require_sound(server)
        with self._changing() as saved:
            other = saved.get(server.name.casefold())
            if other and other.launch == server.launch:
                server = replace(other, timeout_s=server.timeout_s)
            elif other and not may_replace:
                raise UserError(f"There is another tool server named {other.name}. Remove it, or use another name.")
            else:
                server = replace(server, always_allowed=(), tools=())
            saved[server.name.casefold()] = server
            return server != other

    def remove(self, name: str) -> Server:
        server = self.find(name)
        with self._changing() as saved:
            saved.pop(name.casefold(), None)
        return server

    def note(self, server: Server, *, tools: tuple[str, ...] | None = None, allow: str | None = None) -> None:
        """Record a server's tools, or that one is always allowed, unless the server was changed meanwhile."""
        with self._changing() as saved:
            if (now := saved.get(server.name.casefold())) and now.launch == server.launch:
                allowed = tuple(dict.fromkeys([*now.always_allowed, *filter(None, [allow])]))
                listed = now.tools if tools is None else tools
                saved[now.name.casefold()] = replace(now, tools=listed, always_allowed=allowed)

    def ask_again(self, name: str) -> None:
        """Have every call of a server's tools wait for approval again."""
        with self._changing() as saved:
            if server := saved.get(name.casefold()):
                saved[name.casefold()] = replace(server, always_allowed=())

    @contextlib.contextmanager
    def _changing(self) -> Iterator[dict[str, Server]]:
        with lock_for(self._path):
            yield (saved := {server.name.casefold(): server for server in self.all()})
            write_json(self._path, _Saved(servers=list(saved.values())), is_private=True)  # it may hold access tokens
