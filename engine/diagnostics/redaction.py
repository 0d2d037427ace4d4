"""Remove from a report whatever identifies a person or a computer, or grants access to something."""

import contextlib
import functools
import getpass
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import resources
from engine.case import Options, Outcome

_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSWORD|API_?KEY", re.IGNORECASE)
_SHORTEST_SECRET = 8
_SHORTEST_PHRASE = 12  # a shorter message, such as "Hello", would also match the report's own text
_DISTINCTIVE_NAME = 6  # a shorter name is removed only as a whole word
_ALWAYS = (
    (r"\bhf_[A-Za-z0-9]{16,}|(?<=Bearer )[\w.~+/=-]{8,}", "[token]"),
    (r"\bsk-[\w-]{20,}|\bgh[pousr]_\w{30,}|\bgithub_pat_\w{30,}", "[token]"),
    (
        r"""((?:password|passwd|secret|api[-_]?key|access[-_]?token)["']?[ \t]{0,3}[=:][ \t]{0,3}["']?)[^\s"']{4,}""",
        r"\1[secret]",
    ),
    (r"(--[\w-]{0,20}(?:password|secret|api-?key|token)[= ])[^\s-]\S{3,}", r"\1[secret]"),
    (r"(?<=://)[^/\s@]{1,200}@", "[credentials]@"),
    (r"(?<![\w.+\]-])[\w.+-]{1,64}@(?:[\w-]{1,64}\.){1,8}[a-z]{2,24}\b", "[address]"),
    # Any home folder: this also catches other people's, and the 8.3 short form of the user's own on Windows.
    (r"(?:\b[A-Z]:)?[\\/]+(?:Users|home)[\\/]+(?:[^\\/\n\"':*?<>|]{1,64}(?=[\\/])|[^\\/\s\"':*?<>|]+)", "~"),
)
_TOKEN_ID = re.compile(r"(?<=\bidx=)-?\d+")  # in the runtime's message about an index out of range
# These fields hold enumerated values. They are never redacted, or a user named "user" or "error" would corrupt them.
_FIXED_FIELDS = frozenset(
    (
        "role",
        "status",
        "stage",
        "severity",
        "verdict",
        "provider",
        "kind",
        "id",
        "finish_reason",
        "state",
        "level",
        "repeat",
        "optimization",
    )
)


class Redactor:
    """Replaces the home folder, user and host names, access tokens and private messages with placeholders."""

    def __init__(self, conversation: Iterable[str] = (), *, hide_token_ids: bool = True) -> None:
        """Each text in `conversation` is removed too, wherever a log line or an error quotes it."""
        literals = {text.strip(): "[conversation]" for text in conversation if len(text.strip()) >= _SHORTEST_PHRASE}
        for name, value in os.environ.items():
            if _SECRET_VARIABLE.search(name) and len(value) >= (1 if name == "HF_TOKEN" else _SHORTEST_SECRET):
                literals[value] = "[token]"
        self._literals = sorted(literals.items(), key=lambda pair: -len(pair[0]))
        home = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(Path.home()))))
        rules = [(home + r"(?!\w)", "~")] if Path.home().name else []
        rules += _ALWAYS
        for name, replacement in sorted(_names().items(), key=lambda pair: -len(pair[0])):
            rules += [(pattern, replacement) for pattern in _patterns_for(name)]
        self._rules = [(re.compile(pattern, re.IGNORECASE), replacement) for pattern, replacement in rules]
        if hide_token_ids:
            self._rules.append((_TOKEN_ID, "[token id]"))

    def text(self, text: str) -> str:
        """Return `text` with everything private replaced."""
        for literal, replacement in self._literals:
            text = text.replace(literal, replacement)
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return text

    def document(self, value: Any) -> Any:
        """Return a redacted copy of JSON-like data. Call it before encoding, since escaping could disguise a name."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list | tuple):
            return [self.document(item) for item in value]
        if isinstance(value, dict):
            return {
                key if key.isidentifier() else self.text(key): item if key in _FIXED_FIELDS else self.document(item)
                for key, item in value.items()
            }
        return value


def _patterns_for(name: str) -> list[str]:
    """Return the patterns that find a user's or a computer's name.

    A name such as "max" or "model" is also a word of the runtime's own, so such a name is removed only where it is
    clearly one: as a folder, before an @, or after a word such as "user". That leaves max_length as it is.
    """
    escaped = re.escape(name)
    if name.lower() not in _own_words():
        return [escaped if len(name) >= _DISTINCTIVE_NAME else rf"(?<![^\W_])(?<!\[){escaped}(?![^\W_])"]
    return [
        rf"(?<=[\\/]){escaped}(?=(?:[-_][\w-]{{0,64}})?[\\/]|(?![\w.]))",
        rf"(?<![\w\[]){escaped}(?=@|-PC\b)",
        *(
            rf"(?<=\b{label}){escaped}(?!\w)"
            for label in ("user ", "user=", "user: ", "name=", "host ", "host=", "host: ")
        ),
    ]


@functools.cache
def _own_words() -> set[str]:
    """Return the words that reports and the runtime's messages are made of, as far as our own tables know them."""
    sources = [resources.read_text(name) for name in ("known_issues.toml", "allowed_options.toml", "codes.toml")]
    prose = re.sub(r"https://\S+", "", " ".join([*sources, *Options.__struct_fields__, *Outcome.__struct_fields__]))
    return {*re.findall("[a-z]+", prose.lower()), "min", "num", "past", "present", "root", "beams", "batch"}


def _names() -> dict[str, str]:
    """Return the placeholder for each name that this user or this computer goes by."""
    users = [Path.home().name, *map(os.environ.get, ("USER", "USERNAME", "LOGNAME"))]
    with contextlib.suppress(OSError, KeyError):  # an account without a name
        users.append(getpass.getuser())
    host = socket.gethostname()
    hosts = [host, host.partition(".")[0], *map(os.environ.get, ("COMPUTERNAME", "HOSTNAME", "USERDOMAIN"))]
    return {name: "[host]" for name in hosts if name} | {name: "[user]" for name in users if name}
