"""Keep a secret, such as an access token, in a file of the data folder that only this user can read."""

import contextlib

import msgspec

from engine.base import paths
from engine.base.errors import UserError
from engine.base.files import write_json
from engine.base.formats import JsonFormat


class _Saved(msgspec.Struct, kw_only=True):
    version: int = 1
    token: str


def read_secret(name: str) -> str | None:
    """Return the secret in the file of this name, or None if there is none that can be read."""
    with contextlib.suppress(UserError, OSError):
        return JsonFormat(_Saved, 1).read(paths.home() / name).token
    return None


def write_secret(name: str, secret: str) -> None:
    """Save a secret. An empty one deletes its file."""
    if secret:
        write_json(paths.home() / name, _Saved(token=secret), is_private=True)
    else:
        (paths.home() / name).unlink(missing_ok=True)
