"""Write a report's failure as one Markdown text, in the form of the bug template of GenAI or of ONNX Runtime.

Its readers maintain the runtime, and know nothing of DML Chat, so it leaves out all that is about our own worker.
"""

import functools
import re
from pathlib import PureWindowsPath

import jinja2

import resources
from engine.base import markdown
from engine.base.files import to_json
from engine.case import WRONG_STAGE, Outcome
from engine.diagnostics import grid, self_test, versions
from engine.diagnostics.packages import family
from engine.diagnostics.report import Report
from engine.diagnostics.report_model import NO_WEIGHTS_NAME
from engine.inference import outcome_text
from engine.providers.table import provider_of

ISSUE_LIMIT_CHARACTERS = 65_536  # GitHub's
_EXCERPT_LINES = 25
_STEPS = {
    "import": "when the package is imported",
    "load": "while the model is being loaded",
    "adapter": "when the LoRA adapter is loaded",
    "generator": "when the Generator is created",
    "prefill": "while the prompt is being processed",
    "decode": "while tokens are being generated",
    "run": "in InferenceSession.run",
}
_HUB_ADDRESS = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(/[\w./-]+|:\w+)?", re.ASCII)


def issue_text(report: Report, model_files: list[str]) -> str:
    """Return the issue for a redacted report that has a failure. Long parts are cut until it fits GitHub's limit."""
    failure = report.failure
    assert failure
    is_genai = report.program.uses_genai if report.program else not report.case.graph and failure.backend != "direct"
    rows = {(row.section, row.name): row.value for row in report.versions}
    packages = {name: value for (section, name), value in rows.items() if section == versions.PACKAGES_SECTION}
    loaded = [
        row
        for row in report.versions
        if row.section in (versions.LIBRARIES_SECTION, versions.PROGRAM_SECTION) and row.name != "Runtime"
    ]
    libraries = {row.name.lower(): row.value.partition(",")[0] for row in loaded}
    runtime = next((value for name, value in packages.items() if family(name, value) == "runtime"), None)
    system = rows.get((versions.SYSTEM_SECTION, "Operating system"), "unknown")
    context = {
        "report": report,
        "failure": failure,
        "is_genai": is_genai,
        "symptom": _symptom(failure),
        "findings": [each for each in report.findings if not each.id.startswith("worker-")][:3],
        "fault": outcome_text.outcome_facts(failure).get("Fault"),
        "error": failure.error if report.program or failure.status == "error" else None,
        "python_stack": failure.crash.python_stack if report.program and failure.crash else [],
        "log": log_excerpt(failure, with_ours=False),
        "model": _where_to_get(report, model_files),
        "config": report.genai_config and to_json(report.genai_config).decode().strip(),
        "matrix": report.matrix and grid.matrix_as_markdown(report.matrix),
        "packages": "\n".join(
            f"{name}=={value}" for name, value in packages.items() if "genai" not in name or is_genai
        ),
        "loaded": "\n".join(f"{row.name} {row.value}" for row in loaded),
        "hardware": [
            row
            for row in report.versions
            if row.section == versions.GPUS_SECTION or row.name in ("CPU", "RAM", "Python")
        ][:12],
        "system": system,
        "platform": {"Wind": "Windows", "Linu": "Linux", "macO": "Mac"}.get(system[:4], "Other / Unknown"),
        "architecture": "ARM64" if re.search("arm64|aarch64", system, re.IGNORECASE) else "X64",
        "runtime": runtime or libraries.get("onnxruntime.dll", "unknown"),
        "provider": _provider(failure),
        "provider_library": libraries.get("directml.dll")
        if failure.device and provider_of(failure.device).uses_direct3d
        else None,
    }
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    share = 1.0
    while True:
        environment.filters |= {"code": functools.partial(_code, share), "block": functools.partial(_block, share)}
        text = environment.from_string(resources.read_text("issue.md.jinja")).render(context, share=share)
        if len(text.encode()) <= ISSUE_LIMIT_CHARACTERS or share < 0.01:
            return text
        share /= 2


def log_excerpt(outcome: Outcome, *, with_ours: bool = True) -> str:
    """Return a run's last error lines, which a maintainer looks for first, or else the end of a program's output.

    Duplicates, our own Python traceback and the "Msg:[" lines, which only repeat an error, are left out.
    """
    hidden = ("python",) if with_ours else ("python", "app")
    errors = dict.fromkeys(
        f"[{line.source}] {line.text}"
        for line in outcome.log
        if line.severity == "error" and line.source not in hidden and not line.text.lstrip().startswith("Msg:[")
    )
    return "\n".join(
        (list(errors) or [line.text for line in outcome.log if line.source == "program"])[-_EXCERPT_LINES:]
    )


def _symptom(failure: Outcome) -> str:
    if failure.stage == WRONG_STAGE:
        return f"The {_provider(failure)} execution provider gives a wrong result, without an error."
    event = {"crash": "The process crashes", "hang": "The process stops making progress"}.get(
        failure.status, "It fails"
    )
    event = "The GPU is lost" if failure.device_lost else event
    place = f"on the {_provider(failure)} execution provider" if failure.device else None
    return " ".join(filter(None, (event, _STEPS.get(failure.stage), place))) + "."


def _provider(failure: Outcome) -> str:
    return provider_of(failure.device).title if failure.device else "Other / Unknown"


def _where_to_get(report: Report, files: list[str]) -> str | None:
    """Return a sentence in Markdown that says where the model is, or None if there was none."""
    model = report.case.model
    if report.notes.script:
        return "The script holds the graph, so no model is needed."
    if files:
        is_whole = NO_WEIGHTS_NAME not in files
        return "The model is in the folder `model` of the attached zip" + (
            "." if is_whole else ", without its weights."
        )
    if address := _HUB_ADDRESS.fullmatch(model.source or ""):
        where = f"The model is https://huggingface.co/{address[1]}" + (
            f" at {markdown.code_span(model.revision[:64])}" if model.revision else ""
        )
        if model.precision or address[2]:
            options = f" --precision {model.precision[:10]}" if model.precision else ""
            command = markdown.code_span(f"dmlchat models pull {address[0][:300]}{options}")
            return f"{where}. To get the same ONNX files, run {command}."
        return f"{where}."
    if model.name == self_test.NAME:
        return "The model is a tiny Llama with random weights. I can attach it."
    name = markdown.code_span(PureWindowsPath(model.name).name[:200])
    return f"The model, {name}, is a local one. I can attach it, or its graph without weights." if model.name else None


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]}\n[…]\n{text[len(text) - length // 2 :]}"


def _code(share: float, value: object) -> str:
    return markdown.code_span(_cut(str(value), int(600 * share)))


def _block(share: float, text: str, language: str = "text", length: int = 6000) -> str:
    return markdown.fenced(_cut(text, int(length * share)), language)
