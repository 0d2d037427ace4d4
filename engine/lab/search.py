"""Search algorithms for the lab's tools. They know nothing of models, and assume only that each test is expensive."""

import itertools
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


async def first_true(low: int, high: int, holds: Callable[[int], Awaitable[bool | None]]) -> int:
    """Return the first index at which `holds` is true, by binary search.

    It is assumed to be false at `low` and true at `high`. It may answer None for "cannot tell", which skips that index.
    """
    silent: set[int] = set()
    while (middle := next((place for place in _from_the_middle(low, high) if place not in silent), None)) is not None:
        if (answer := await holds(middle)) is None:
            silent.add(middle)
        else:
            low, high = (low, middle) if answer else (middle, high)
    return high


def _from_the_middle(low: int, high: int) -> Iterator[int]:
    """Yield every index strictly between `low` and `high`, from the middle outwards."""
    middle = (low + high) // 2
    pairs = itertools.zip_longest(range(middle, low, -1), range(middle + 1, high))
    return (place for pair in pairs for place in pair if place is not None)


async def find_changes(count: int, test: Callable[[int], Awaitable[Hashable | None]], *, scan: bool = False) -> None:
    """Call `test` on enough of `count` indices to narrow each change of its result down to two neighbours.

    `test` keeps its own results, and returns None for an index that cannot be tested. Every index is tested with
    `scan`, and also if the two ends agree, since they could then hide a change that was later undone.
    """
    results: dict[int, Hashable | None] = {}

    async def first_testable(places: Iterable[int]) -> int | None:
        for place in places:
            if place not in results:
                results[place] = await test(place)
            if results[place] is not None:
                return place
        return None

    async def narrow(low: int, high: int) -> None:
        if results[low] != results[high] and (middle := await first_testable(_from_the_middle(low, high))) is not None:
            await narrow(low, middle)
            await narrow(middle, high)

    low, high = await first_testable(range(count)), await first_testable(range(count)[::-1])
    if low is None or high is None:
        return
    if not scan and results[low] != results[high]:
        await narrow(low, high)
        return
    for place in range(low, high):
        await first_testable([place])


async def minimise(items: Sequence[T], holds: Callable[[list[T]], Awaitable[bool]]) -> list[T]:
    """Return a part of `items` for which `holds` is still true, by dropping ever smaller runs of them.

    This is a simple form of delta debugging. At least one item is always kept.
    """
    kept, size = list(items), len(items) // 2
    while size:
        start, before = 0, len(kept)
        while start < len(kept):
            rest = kept[:start] + kept[start + size :]
            if rest and await holds(rest):
                kept = rest
            else:
                start += size
        size = min(size // 2, len(kept) - 1) if size > 1 else int(1 < len(kept) < before)
    return kept
