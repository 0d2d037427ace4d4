"""Find the Windows status codes and POSIX signals that a log mentions, however it spells them."""

import functools
import re

import msgspec

from engine.base.log_search import compile_linear
from engine.inference import codes

_MOST_CODES = 10
_WINDOWS_ERROR = 0x80070000  # an HRESULT holds a Windows error number in its low 16 bits


class Code(msgspec.Struct, frozen=True):
    """A Windows status code or a POSIX signal that a log mentions, with its meaning in plain words."""

    name: str
    meaning: str


def codes_in(log: bytes) -> list[Code]:
    """Return the log's first few different codes: Windows' in the order in which they appear, and then the signals."""
    found: list[Code] = []
    for _ in range(2 * _MOST_CODES):  # one code may have several spellings
        if not (match := _pattern().search(log)):
            break
        found.append(_decode(match))
        # Its repetitions are removed, so that the number of searches does not grow with the log.
        log = log[match.end() :].replace(next(filter(None, match.groups())), b" ")
    return sorted(dict.fromkeys(found), key=lambda code: code.name.startswith("SIG"))[:_MOST_CODES]


@functools.cache
def _pattern() -> re.Pattern[bytes]:
    # A positive decimal could as well be a size in bytes, so it counts only if it is a known code or a Windows error.
    known = "|".join(map(str, codes.known_windows_codes()))
    return compile_linear(
        r"(?:(?:0x|tid\(\w+\) )([8C][0-9A-F]{7}|E06D7363|E0434352)"
        r"|\b((?:8007|887[AE]|C000)[0-9A-F]{4}|8000400[0-9A-F]|C0262002)"
        rf"|(?:^|[^\w.])(-(?:107[1-3]|200[45]|214[5-7])\d{{6}}|21479[4-9]\d{{4}}|{known})"
        r"|(\[WinError \d{1,4})"
        r"|\b((?-i:SIG(?:ABRT|BUS|FPE|ILL|KILL|SEGV|TERM|TRAP))))\b"
    )


def _decode(match: re.Match[bytes]) -> Code:
    marked, bare, decimal, error, signal = match.groups()
    if signal:
        return Code(signal.decode(), codes.signal_meaning(signal.decode()))
    if error:
        return Code(*codes.windows_code(_WINDOWS_ERROR | int(error.split()[1])))
    return Code(*codes.windows_code(int(decimal) if decimal else int(marked or bare, 16)))
