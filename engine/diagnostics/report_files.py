"""Turn a Report into the files of its zip, with everything private removed."""

import zipfile
from pathlib import Path

import jinja2
from msgspec.structs import replace

import resources
from engine.base import markdown
from engine.base.destinations import destination
from engine.base.files import to_json
from engine.case import Outcome
from engine.diagnostics import grid
from engine.diagnostics.privacy import private_texts, redacted, without_messages, without_reply
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.report import Report
from engine.inference import outcome_text

_EXCERPT_LINES = 25
_REPEATS = {
    "reproduced": "The failure came back when the run was repeated with capture on.",
    "different failure": "Repeating the run with capture on gave a different failure.",
    "not reproduced": "The failure did not come back when the run was repeated with capture on.",
    "succeeded": "The run succeeded with capture on.",
    "failed": "The run failed with capture on.",
    "not repeated": "The run was not repeated, so there is no debug-layer log.",
}


def render_report(report: Report, *, include_prompts: bool) -> dict[str, bytes]:
    """Return the redacted report's files by name, in the order in which a maintainer would read them."""
    public = _redacted(report, include_prompts)
    runs = {"Original run": public.original, "Run with capture": public.rerun}
    context = {
        "report": public,
        "title": report_headline(public),
        "repeat": _REPEATS[public.repeat],
        "runs": {name: outcome for name, outcome in runs.items() if outcome},
        "config": to_json(public.genai_config).decode(),
        "outcome_text": outcome_text,
        "grid": grid,
    }
    files = {
        "summary.md": _template("report.md.jinja", html=False).render(context).encode(),
        "report.html": _template("report.html.jinja", html=True).render(context).encode(),
        "report.json": to_json(public),
        "case.json": to_json(public.case),
    }
    for name, outcome in ("original", public.original), ("rerun", public.rerun):
        if outcome:
            files[f"logs/{name}.log"] = "".join(f"{line}\n" for line in outcome.log).encode()
    if public.app_log:
        files["logs/app.log"] = "".join(f"{line}\n" for line in public.app_log).encode()
    if report.minidump:
        files["crash.dmp"] = report.minidump
    return files


def write_report(files: dict[str, bytes], path: Path) -> None:
    """Write the files from `render_report` to a zip at `path`, which appears only once it is complete."""
    with destination(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def report_headline(report: Report) -> str:
    """Return the report's title, which describes the first of its runs that failed."""
    failures = (outcome for outcome in (report.original, report.rerun) if outcome and outcome.status != "ok")
    return next(map(outcome_text.outcome_headline, failures), "No failure was seen")


def repeat_sentence(report: Report) -> str:
    """Return a sentence that says whether the run was repeated, and what came of that."""
    return _REPEATS[report.repeat]


def _redacted(report: Report, include_prompts: bool) -> Report:
    report, private = replace(report, minidump=None), list[str]()
    if not include_prompts:
        outcomes = [outcome for outcome in (report.original, report.rerun) if outcome]
        private = private_texts(report.case, outcomes)
        report = replace(
            report,
            includes_prompts=False,
            case=without_messages(report.case, outcomes),
            original=report.original and without_reply(report.original),
            rerun=report.rerun and without_reply(report.rerun),
        )
    return redacted(report, Redactor(private, hide_token_ids=not include_prompts))


def _template(name: str, *, html: bool) -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=html, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "code": markdown.code_span,
        "cell": markdown.table_cell,
        "fence": lambda text: markdown.fenced(text, "text"),
        "excerpt": _excerpt,
    }
    return environment.from_string(resources.read_text(name))


def _excerpt(outcome: Outcome) -> str:
    """Return a run's last error lines, which a maintainer looks for first.

    Duplicates, our own Python traceback and the "Msg:[" lines, which only repeat an error, are left out.
    """
    errors = dict.fromkeys(
        f"[{line.source}] {line.text}"
        for line in outcome.log
        if line.severity == "error" and line.source != "python" and not line.text.lstrip().startswith("Msg:[")
    )
    return "\n".join(list(errors)[-_EXCERPT_LINES:])
