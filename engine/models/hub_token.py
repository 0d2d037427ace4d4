"""The access token for Hugging Face, which gated and private repositories need."""

import contextlib
import os
import re
from pathlib import Path

import msgspec

from engine.base import paths
from engine.base.errors import UsageError, UserError
from engine.base.files import replacing, to_json
from engine.base.formats import JsonFormat


class _Saved(msgspec.Struct, kw_only=True):
    version: int = 1
    token: str


def saved_token() -> str | None:
    """Return the token that the user gave the window, if any."""
    with contextlib.suppress(UserError, OSError):
        return JsonFormat(_Saved, 1).read(_file()).token
    return None


def save_token(token: str) -> None:
    """Keep a token in a file that only this user can read. An empty one deletes that file."""
    if not (token := token.strip()):
        _file().unlink(missing_ok=True)
    elif not re.fullmatch(r"[!-~]{8,512}", token):
        raise UsageError(
            "That is not an access token. Copy one, which begins with hf_, from your Hugging Face settings."
        )
    else:
        with replacing(_file()) as scratch:
            scratch.touch()
            scratch.chmod(0o600)
            scratch.write_bytes(to_json(_Saved(token=token)))


def token_in_use() -> str | None:
    """Return HF_TOKEN, or else the window's token, or else that of 'hf auth login'."""
    from huggingface_hub import get_token  # slow to import

    return (None if os.environ.get("HF_TOKEN") else saved_token()) or get_token()


def _file() -> Path:
    return paths.home() / "hub-token.json"
