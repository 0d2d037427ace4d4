"""The supervisor's parts that need no worker. tests/inference/test_host.py drives them together."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.inference import codes, worker_log
from engine.inference.process import start_parent_watch
from engine.inference.watchdog import TICK_S, Limits, Watchdog
from tests.support import posix_only


def seconds_until_hung(cpu_share):
    dog, now_s = Watchdog(Limits(motionless_s=10, silent_s=100), 0), 0
    while not dog.is_hung(now_s := now_s + TICK_S, now_s * cpu_share):
        pass
    return now_s


def test_a_worker_that_computes_gets_longer_than_one_that_does_nothing():
    assert (seconds_until_hung(cpu_share=0), seconds_until_hung(cpu_share=1)) == (10, 100)


def test_a_night_of_sleep_is_not_a_hang():
    dog = Watchdog(Limits(motionless_s=10, silent_s=100), 0)

    assert not dog.is_hung(TICK_S, 0)
    assert not dog.is_hung(8 * 3600, 0)


@given(
    lines=st.lists(st.tuples(st.text("abc [é上\u0a00", max_size=20), st.sampled_from(["utf-8", "utf-16-le"]))),
    size=st.integers(1, 50),
)
def test_a_stream_that_mixes_utf16_and_utf8_is_decoded_wherever_it_is_cut(lines, size):
    data = b"".join(f"\x1b[1;31m20{text}\x1b[m\r\n".encode(encoding) for text, encoding in lines)
    decoder = worker_log.MixedDecoder()

    decoded = [line for start in range(0, len(data), size) for line in decoder.feed(data[start : start + size])]

    assert decoded + decoder.flush() == [f"20{text}" for text, _ in lines]


def test_a_warning_without_a_newline_does_not_swallow_the_next_wide_line():
    assert worker_log.MixedDecoder().feed(b"Warning: no SDK" + "[E:x] bad\n".encode("utf-16-le")) == [
        "Warning: no SDK",
        "[E:x] bad",
    ]


def test_a_long_log_keeps_its_start_and_its_end():
    log = worker_log.WorkerLog()
    for number in range(20_000):
        log.add("app", "info", str(number))

    texts = [line.text for line in log.lines()]

    assert len(texts) == worker_log.HEAD_LINES + 1 + worker_log.TAIL_LINES
    assert (texts[0], texts[worker_log.HEAD_LINES], texts[-1]) == ("0", "[15000 lines left out]", "19999")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (-1073741819, "STATUS_ACCESS_VIOLATION"),
        (0x887A0006, "DXGI_ERROR_DEVICE_HUNG"),
        (0x80070123, "Windows error 291"),
        (0xC0001234, "NTSTATUS"),
        (0x887A7777, "DXGI facility"),
    ],
)
def test_windows_codes_are_decoded(code, words):
    assert words in " ".join(codes.windows_code(code))


@posix_only
def test_the_guard_for_macos_kills_when_its_pipe_closes_and_not_when_released():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        start_parent_watch(process.pid).communicate(b"\n")
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)

        start_parent_watch(process.pid).communicate()
        assert process.wait(20) == -9
