"""Decide where the server listens and who may use it.

A web page can send requests to this computer. Its browser then names the page in `Origin`, or, if the page has pointed
a name of its own at this computer, names that in `Host`. So both are always checked.
"""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from engine.base import UsageError
from ui.server.errors import ApiError
from ui.server.limits import DEFAULT_HOST, DEFAULT_PORT

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[\w.:\[\]-]+")


@dataclass(frozen=True)
class Access:
    """The server's address and rules. Rules that would leave it open, or could never match, raise a UsageError."""

    host: str = DEFAULT_HOST
    port: int = DEFAULT_PORT  # 0 picks a free one
    api_key: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of the web pages and apps that may use the server
    host_names: tuple[str, ...] = ()  # further names under which it may be reached

    def __post_init__(self) -> None:
        if self.is_shared and not self.api_key:
            raise UsageError(
                f"Other computers could reach a server on {self.host or 'every address'}, so it needs a key. Give one "
                f"with --api-key, or listen on {DEFAULT_HOST}."
            )
        if self.api_key and not re.fullmatch(r"[!-~]+", self.api_key):
            raise UsageError("The API key can have only ASCII letters, digits and signs, and no spaces. Change it.")
        if odd := next((each for each in self.plain_origins if not _ORIGIN.fullmatch(each)), None):
            raise UsageError(
                f"'{odd}' is not an origin. Give each in full, without a path or a wildcard, as in "
                "http://localhost:3000 or app://obsidian.md."
            )

    @property
    def is_shared(self) -> bool:
        return not _is_loopback(self.host)

    @property
    def plain_origins(self) -> list[str]:
        """The origins as a browser spells them."""
        return [origin.lower().rstrip("/") for origin in self.origins]

    def check_sender(self, headers: Mapping[str, str]) -> None:
        """Raise an ApiError if a request may come from a web page that was not allowed."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not ((match := _HOST_HEADER.fullmatch(host)) and self._answers_to(match[1] or match[2])):
            step = "Use its address, or allow that name in the Server view's settings, or with --allow-host."
            raise ApiError(403, f"This server does not answer to the name '{host[:100]}'. {step}", "host_not_allowed")
        if origin is None and headers.get("sec-fetch-site") == "cross-site":  # such as an image on a page
            origin = "another site"
        if origin is not None and origin.lower() not in (*self.plain_origins, f"http://{host}"):
            step = "If you trust it, allow it in the Server view's settings, or with --allow-origin."
            raise ApiError(403, f"Requests from '{origin[:100]}' are not allowed. {step}", "origin_not_allowed")

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Raise an ApiError if the server has a key, and the request lacks it."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if self.api_key and not any(hmac.compare_digest(each.encode(), self.api_key.encode()) for each in given):
            step = "Send it as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            raise ApiError(401, f"The API key is missing or wrong. {step}", "invalid_api_key")

    def _answers_to(self, name: str) -> bool:
        if _is_loopback(name) or name in (each.lower() for each in self.host_names):
            return True
        address = _address(name)
        return self.is_shared and (name == self.host.lower() or (address is not None and not address.is_global))


def _is_loopback(name: str) -> bool:
    return name.lower() == "localhost" or ((address := _address(name)) is not None and address.is_loopback)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
