"""The access token for Hugging Face, which gated and private repositories need."""

import os
import re

from engine.base.errors import UsageError
from engine.base.secret_files import read_secret, write_secret

_FILE = "hub-token.json"


def saved_token() -> str | None:
    """Return the token that the user gave the window, if any."""
    return read_secret(_FILE)


def save_token(token: str) -> None:
    """Keep a token for later starts. An empty one is forgotten."""
    if not re.fullmatch(r"([!-~]{8,512})?", token := token.strip()):
        raise UsageError(
            "That is not an access token. Copy one, which begins with hf_, from your Hugging Face settings."
        )
    write_secret(_FILE, token)


def token_in_use() -> str | None:
    """Return HF_TOKEN, or else the window's token, or else that of 'hf auth login'."""
    from huggingface_hub import get_token  # slow to import

    return (None if os.environ.get("HF_TOKEN") else saved_token()) or get_token()
