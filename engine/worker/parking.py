"""Keep copies of the KV caches of other conversations, so that programs that take turns need not start from the top."""

import copy
from dataclasses import dataclass

from engine.worker import protocol
from engine.worker.backends.interface import Backend, CacheCopy
from engine.worker.sequence import KeptSequence

MOST_PARKED = 3
WORTH_PARKING_TOKENS = 256  # fewer are quickly read again


@dataclass(frozen=True, eq=False)
class _Parked:
    sequence: KeptSequence
    cache: CacheCopy


class Parking:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parked: list[_Parked] = []  # the one that was used longest ago comes first

    def clear(self) -> None:
        self._parked.clear()

    def exchange(self, current: KeptSequence, request: protocol.Generate) -> KeptSequence:
        """Return the sequence that shares most with the request's prompt, and have it in the backend's cache.

        The `current` one is parked if the request would overwrite much of it.
        """
        shared = current.shared_with(request)
        best = max(self._parked, key=lambda each: each.sequence.shared_with(request), default=None)
        if best and best.sequence.shared_with(request) < shared + WORTH_PARKING_TOKENS:
            best = None
        if best and not _loses_much(best.sequence, request):
            self._parked.remove(best)
        if _loses_much(current, request) and (
            cache := self._backend.copy_cache(current.read_tokens, request.parking_bytes)
        ):
            self._parked.append(_Parked(copy.copy(current), cache))
        while (
            len(self._parked) > MOST_PARKED
            or sum(each.cache.size_bytes for each in self._parked) > request.parking_bytes
        ):
            del self._parked[0]
        if best is None:
            return current
        self._backend.restore_cache(best.cache)
        return copy.copy(best.sequence)


def _loses_much(sequence: KeptSequence, request: protocol.Generate) -> bool:
    return sequence.read_tokens - sequence.shared_with(request) >= WORTH_PARKING_TOKENS
