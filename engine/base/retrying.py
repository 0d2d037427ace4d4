"""Repeat a request that failed for a passing reason, such as a change of Wi-Fi or a busy server."""

import email.utils
import time
from collections.abc import Callable
from typing import TypeVar

import httpx2

from engine.base.progress import Progress, Reporter

T = TypeVar("T")
PATIENCE_S = 60.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 10.0
_LONGEST_RETRY_AFTER_S = 300.0  # for longer, the user is told to come back later
_TICK_S = 0.2


class Retries:
    """Waits ever longer between tries, and gives up once they have brought nothing for about a minute."""

    def __init__(self, report: Reporter, unreachable_s: float | None = None) -> None:
        """`unreachable_s` is a shorter patience for a server that does not answer at all."""
        self._report, self._unreachable_s = report, unreachable_s
        self.reset()

    def reset(self) -> None:
        """Start counting afresh, because a try has made progress."""
        self._failing_since_s: float | None = None
        self._pause_s = _FIRST_PAUSE_S

    def run(self, attempt: Callable[[], T]) -> T:
        """Return what `attempt` does. Its error is raised if that is no passing one, or if the patience has run out."""
        while True:
            try:
                return attempt()
            except (httpx2.UnsupportedProtocol, httpx2.LocalProtocolError):
                raise
            except httpx2.TransportError:
                if not self._pause("The connection failed", 0, min(PATIENCE_S, self._unreachable_s or PATIENCE_S)):
                    raise
            except httpx2.HTTPStatusError as error:
                status, asked_s = error.response.status_code, _retry_after_s(error.response)
                is_passing = (status in (408, 429) or status >= 500) and asked_s <= _LONGEST_RETRY_AFTER_S
                if not (is_passing and self._pause("The server is busy", asked_s, PATIENCE_S)):
                    raise

    def _pause(self, why: str, least_s: float, patience_s: float) -> bool:
        now_s = time.monotonic()
        self._failing_since_s = now_s if self._failing_since_s is None else self._failing_since_s
        if now_s - self._failing_since_s >= patience_s:
            return False
        until_s, self._pause_s = now_s + max(least_s, self._pause_s), min(self._pause_s * 2, _LONGEST_PAUSE_S)
        while (left_s := until_s - time.monotonic()) > 0:
            self._report(Progress(f"{why}. Trying again", task="download"))  # which is also how Cancel gets through
            time.sleep(min(left_s, _TICK_S))
        return True


def _retry_after_s(response: httpx2.Response) -> float:
    """Return how long the server asks us to wait. It gives a number of seconds or a date."""
    value = response.headers.get("Retry-After", "").strip()
    try:
        return float(value) if value.isdigit() else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0
