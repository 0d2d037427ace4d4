"""List what Windows' event log holds about this computer's crashes in the runtime, and about resets of its GPUs."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Literal
from xml.etree import ElementTree

import msgspec

from engine.base.errors import UserError
from engine.case import Finding
from engine.diagnostics.explain import explain_log
from engine.diagnostics.faults import FaultingModule

if sys.platform == "win32":
    from engine.windows import event_log

CRASH_DAYS = 30
_MOST_READ, _MOST_LISTED = 500, 50
_RECENT = f"TimeCreated[timediff(@SystemTime) <= {CRASH_DAYS * 86_400_000}]"
_QUERIES = {
    "Application": f"*[System[(EventID=1000 or EventID=1026) and {_RECENT}]]",
    "System": f"*[System[EventID=4101 and {_RECENT}]]",
}
_OURS = {"fault-in-runtime", "fault-in-driver", "fault-in-old-vc-runtime"}


class LoggedCrash(msgspec.Struct, frozen=True):
    time: str  # in UTC, as ISO 8601
    kind: Literal["crash", "gpu-reset"]
    what: str  # the program and the module, or the driver
    text: str  # the entry, in the form that `explain` reads
    findings: list[Finding] = []


def recent_crashes() -> list[LoggedCrash]:
    """Return the entries of the last CRASH_DAYS days, the newest first, each with its known causes."""
    if sys.platform == "win32":
        try:
            logs = (itertools.islice(event_log.entries(*each), _MOST_READ) for each in _QUERIES.items())
            return crashes_in(itertools.chain.from_iterable(logs))
        except OSError as error:
            raise UserError(f"Windows' event log cannot be read ({error}). Open Event Viewer instead.") from error
    else:
        raise UserError("Only Windows has this event log. Here, run the program with 'dmlchat capture' instead.")


def crashes_in(entries: Iterable[str]) -> list[LoggedCrash]:
    """Do as `recent_crashes` for entries in XML."""
    found = sorted((crash for entry in entries for crash in _read(entry)), key=lambda crash: crash.time, reverse=True)
    return [
        msgspec.structs.replace(each, findings=explain_log(each.text, name_lines=False).findings)
        for each in found[:_MOST_LISTED]
    ]


def _read(entry: str) -> Iterator[LoggedCrash]:
    """Yield the crash that an entry tells of, if it concerns the runtime. Its values are the same in every language."""
    try:
        event = ElementTree.fromstring(entry)
    except ElementTree.ParseError:
        return
    source = "".join(each.get("Name", "") for each in event.iterfind("{*}System/{*}Provider"))
    time = "".join(f"{each.get('SystemTime', '')[:19]}Z" for each in event.iterfind("{*}System/{*}TimeCreated"))
    data = [each.text or "" for each in event.iterfind("{*}EventData/{*}Data")]
    if source == "Display" and data:
        yield LoggedCrash(time, "gpu-reset", data[0], f"Display driver {data[0]} stopped responding, and was reset.")
    elif source == ".NET Runtime" and data and "onnxruntime" in data[0].lower():
        yield LoggedCrash(time, "crash", data[0].partition("\n")[0].rpartition(": ")[2].strip(), data[0])
    elif source == "Application Error" and len(data) >= 8 and _OURS & FaultingModule(data[3], data[4]).facts().keys():
        lines = [
            f"Faulting application name: {data[0]}, version: {data[1]}",
            f"Faulting module name: {data[3]}, version: {data[4]}",
            f"Exception code: 0x{data[6].removeprefix('0x')}",
            f"Fault offset: 0x{data[7].removeprefix('0x')}",
            *(f"Faulting module path: {path}" for path in data[11:12]),
        ]
        yield LoggedCrash(time, "crash", f"{data[0]}, in {data[3]}", "\n".join(lines))
