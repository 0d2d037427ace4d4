"""Write a report: versions, devices, the last Outcome and the worker's log, without the conversation."""

import platform
import zipfile
from importlib import metadata
from pathlib import Path

import msgspec

import engine
from engine.diagnostics.last_run import Run
from engine.files import replacing, to_json
from engine.hardware.devices import Device

REPORT_VERSION = 1


def write_report(path: Path, devices: list[Device], run: Run | None) -> None:
    versions = {"dmlchat": engine.__version__, "python": platform.python_version(), "os": platform.platform()}
    versions |= {d.name: d.version for d in metadata.distributions() if d.name.startswith("onnxruntime")}
    outcome = run and msgspec.structs.replace(run.outcome, text="", log=[])
    document = {"version": REPORT_VERSION, "versions": versions, "devices": devices, "outcome": outcome}
    with replacing(path) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("report.json", to_json(document))
        archive.writestr("worker.log", "\n".join(map(str, run.outcome.log if run else [])))
