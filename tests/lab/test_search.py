import asyncio

from hypothesis import given
from hypothesis import strategies as st

from engine.lab.search import find_changes, first_true, minimise


def searched(results, **options):
    asked = []

    async def test(place):
        asked.append(place)
        return results[place]

    asyncio.run(find_changes(len(results), test, **options))
    assert len(asked) == len(set(asked))
    return set(asked)


@given(st.lists(st.integers(1, 12), min_size=2, max_size=4), st.sets(st.integers(0, 47)))
def test_each_change_is_pinned_between_the_nearest_places_that_can_be_tested(lengths, broken):
    plain = [number for number, length in enumerate(lengths) for _ in range(length)]
    results = [None if place in broken else result for place, result in enumerate(plain)]
    testable = [place for place, result in enumerate(results) if result is not None]

    asked = searched(results)

    for before, after in zip(testable, testable[1:], strict=False):  # noqa: RUF007
        assert results[before] == results[after] or {before, after} <= asked


def test_one_change_among_36_releases_takes_eight_runs():
    assert max(len(searched([place >= change for place in range(36)])) for change in range(1, 36)) <= 8


def test_ends_that_agree_are_scanned_between():
    assert searched(["ok", "ok", "crash", "ok", "ok"]) == {0, 1, 2, 3, 4}
    assert searched(["ok", "crash", "ok", "ok", "ok", "error"], scan=True) == {0, 1, 2, 3, 4, 5}


@given(st.integers(1, 60), st.sets(st.integers(1, 59)))
def test_places_that_cannot_tell_do_not_mislead(turn, silent):
    async def holds(place):
        return None if place in silent else place >= turn

    assert asyncio.run(first_true(0, 60, holds)) == next(p for p in range(turn, 61) if p not in silent)


@given(st.integers(1, 40).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1))))
def test_only_what_matters_is_kept(given_):
    count, needed = given_

    async def holds(items):
        return needed <= set(items)

    assert asyncio.run(minimise(range(count), holds)) == sorted(needed)
