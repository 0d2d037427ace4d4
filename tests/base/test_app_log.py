import logging

from engine.base import app_log
from engine.base.app_log import app_log_path, read_app_log, start_app_log


def test_an_exception_is_logged_by_its_type_and_stack_and_never_by_its_message():
    start_app_log()
    private = "my diagnosis is"
    try:
        try:
            {}[private]
        except KeyError as cause:
            raise ExceptionGroup(private, [ValueError(private)]) from cause
    except ExceptionGroup:
        logging.getLogger("engine.anything").exception("It failed")

    text = app_log_path().read_text(encoding="utf-8")

    assert all(part in text for part in ("It failed", "KeyError", "ValueError", "ExceptionGroup", "test_app_log.py"))
    assert private not in text


def test_the_log_rotates_and_a_report_gets_its_latest_lines(monkeypatch):
    monkeypatch.setattr(app_log, "FILE_LIMIT_BYTES", 1000)
    start_app_log()

    for number in range(200):
        logging.getLogger("ui.anything").info("line %d", number)

    sizes = [path.stat().st_size for path in app_log_path().parent.iterdir()]
    assert len(sizes) == 1 + app_log.EARLIER_FILES and max(sizes) < 1100
    numbers = [int(line.rpartition(" ")[2]) for line in read_app_log()]
    assert numbers == list(range(numbers[0], 200)) and len(numbers) > 15
