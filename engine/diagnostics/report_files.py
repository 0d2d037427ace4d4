"""Turn a Report into the files of its zip, with everything private removed."""

import zipfile
from pathlib import Path

import jinja2
from msgspec.structs import replace

import resources
from engine.base import markdown
from engine.base.destinations import destination
from engine.base.files import to_json
from engine.diagnostics import grid
from engine.diagnostics.issue import issue_text, log_excerpt
from engine.diagnostics.privacy import private_texts, redacted, without_messages, without_reply
from engine.diagnostics.redaction import Redactor
from engine.diagnostics.report import Report
from engine.inference import outcome_text

ISSUE_NAME = "issue.md"
_REPEATS = {
    "reproduced": "The failure came back when the run was repeated with capture on.",
    "different failure": "Repeating the run with capture on gave a different failure.",
    "not reproduced": "The failure did not come back when the run was repeated with capture on.",
    "succeeded": "The run succeeded with capture on.",
    "failed": "The run failed with capture on.",
    "not repeated": "The run was not repeated, so there is no debug-layer log.",
}


def render_report(report: Report, *, include_prompts: bool, model: dict[str, bytes] | None = None) -> dict[str, bytes]:
    """Return the redacted report's files by name, in the order in which a maintainer would read them.

    `model` holds further files, from engine.diagnostics.report_model.
    """
    public = _redacted(report, include_prompts)
    runs = {"The program" if public.program else "Original run": public.original, "Run with capture": public.rerun}
    context = {
        "report": public,
        "title": report_headline(public),
        "repeat": repeat_sentence(public),
        "contents": _contents(public),
        "runs": {name: outcome for name, outcome in runs.items() if outcome},
        "config": to_json(public.genai_config).decode(),
        "outcome_text": outcome_text,
        "grid": grid,
    }
    files = {
        "summary.md": _template("report.md.jinja", html=False).render(context).encode(),
        **({ISSUE_NAME: issue_text(public, list(model or {})).encode()} if public.failure else {}),
        **({"repro.py": public.script.encode()} if public.script else {}),
        "report.html": _template("report.html.jinja", html=True).render(context).encode(),
        "report.json": to_json(public),
        "case.json": to_json(public.case),
    }
    for name, outcome in ("original", public.original), ("rerun", public.rerun):
        if outcome:
            files[f"logs/{name}.log"] = "".join(f"{line}\n" for line in outcome.log).encode()
    if public.program and public.program.packages:
        files["packages.txt"] = "".join(
            f"{name}=={version}\n" for name, version in public.program.packages.items()
        ).encode()
    if public.app_log:
        files["logs/app.log"] = "".join(f"{line}\n" for line in public.app_log).encode()
    if report.minidump:
        files["crash.dmp"] = report.minidump
    return files | (model or {})


def write_report(files: dict[str, bytes], path: Path) -> None:
    """Write the files from `render_report` to a zip at `path`, which appears only once it is complete."""
    with destination(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def report_headline(report: Report) -> str:
    """Return the report's title, which describes the first of its runs that failed."""
    if report.program and report.original:
        return outcome_text.program_headline(report.original)
    failures = (outcome for outcome in (report.original, report.rerun) if outcome and outcome.status != "ok")
    return next(map(outcome_text.outcome_headline, failures), "No failure was seen")


def repeat_sentence(report: Report) -> str:
    """Return a sentence that says whether the run was repeated, and what came of that."""
    return "It ran once, with capture on." if report.program else _REPEATS[report.repeat]


def _contents(report: Report) -> str:
    if report.program:
        return "The program's own output is included, without the names and secrets that could be recognised."
    private = "Real inputs" if report.case.graph else "Prompts and replies"
    return f"{private} are {'included' if report.includes_prompts else 'left out'}."


def _redacted(report: Report, include_prompts: bool) -> Report:
    script = report.private_script if include_prompts and report.private_script else report.script
    report, private = replace(report, minidump=None, script=script, private_script=None), list[str]()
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
        "excerpt": log_excerpt,
    }
    return environment.from_string(resources.read_text(name))
