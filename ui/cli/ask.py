"""dmlchat ask"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine import inference, models, prompt
from engine.base import UsageError, read_text, write_json
from engine.case import Case, Message, ModelRef, Options, Outcome
from engine.events import Reporter
from ui.cli.output import device_option, format_findings, json_option, print_json, runtime_option, warn, write
from ui.cli.running import on_ctrl_c, with_service

if TYPE_CHECKING:
    from engine.service import Service

PROMPT_LIMIT_BYTES = 8 * 2**20

model_option = click.option(
    "--model", metavar="NAME|PATH", help="Default: the window's choice, or else the starter is fetched."
)
force_option = click.option("--force", is_flag=True, help="Load the model in spite of the check's warnings.")
_REPLY_OPTIONS = (
    click.option("--adapter", metavar="NAME|PATH", help="A LoRA adapter: see 'dmlchat adapters'."),
    click.option("--system", metavar="TEXT", help="A system prompt. Default: only what the model's template adds."),
    click.option("--max-tokens", type=int, help="Cut the reply after this many tokens."),
    click.option("--context", type=int, help="Tokens for the prompt and the reply together. Default: 4096 at most."),
    click.option("--temperature", type=float, help="0 is greedy. Default: the model's own, which for most is greedy."),
    click.option("--top-k", type=int, help="Sample among this many tokens; 0 is no limit."),
    click.option("--top-p", type=float, help="Sample among the tokens that make up this probability."),
    click.option("--repetition-penalty", type=float, help="Above 1, tokens that were used already are less likely."),
    click.option("--stop", metavar="TEXT", multiple=True, help="End the reply before this text. Can be repeated."),
    click.option("--seed", type=int, help="Default: a random one, which the Case records."),
)


def reply_options(command: Callable[..., int]) -> Callable[..., int]:
    for option in reversed(_REPLY_OPTIONS):
        command = option(command)
    return command


@click.command()
@click.argument("question", metavar="PROMPT")
@model_option
@device_option
@reply_options
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(path_type=Path),
    help="Attach a text, code or PDF file. Can be repeated.",
)
@runtime_option
@click.option("--save-case", type=click.Path(dir_okay=False, path_type=Path), help="Write the run as a Case file.")
@force_option
@click.option("--capture", is_flag=True, help="Switch the debug layers and verbose logs on; --json shows them.")
@json_option
def ask(
    question: str,
    model: str | None,
    device: str,
    adapter: str | None,
    files: tuple[Path, ...],
    runtime: str | None,
    force: bool,
    save_case: Path | None,
    capture: bool,
    as_json: bool,
    **given: Any,
) -> int:
    """Answer PROMPT, streaming the reply. With - the prompt is read from standard input. Ctrl+C stops the reply."""

    given, question = chosen(given), _read_prompt(question)
    prompt.require_few(len(files))
    messages = [Message("system", system)] if (system := given.pop("system", "")) else []
    messages.append(
        Message("user", prompt.with_attachments(question, [prompt.read_attachment(file) for file in files]))
    )
    options = Options(**given)

    async def work(service: Service, report: Reporter) -> Outcome:
        service.host.options.capture = capture
        name = model if model is not None else service.default_model()
        case = Case(
            runtime=runtime,
            model=ModelRef(models.STARTER if name is None else name),
            device=device,
            adapter=adapter,
            options=options,
            messages=messages,
        )
        try:
            prompt.validate(options)
            if runtime:
                await service.add_runtime(runtime, report)
            if name is None:
                await fetch_starter(service, device, report)
            async with service.host.submit(case, force=force) as reply:
                with on_ctrl_c(reply.cancel):
                    async for delta in reply:
                        if not as_json:
                            write_text(delta)
                return await reply.outcome
        finally:
            if save_case:  # last, because the run may first have to make the files that the Case names
                write_json(save_case, await service.pin(case))

    outcome = with_service(work)
    if as_json:
        print_json(outcome)
    else:
        write("\n" if outcome.text else "")
        print_outcome(outcome)
    return 0 if outcome.status == "ok" else 1


def chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Those of the reply's options that the user gave."""
    for text in given["system"] or "", *given["stop"]:
        _checked(text)
    return {name: value for name, value in given.items() if value not in (None, ())}


async def fetch_starter(service: Service, device: str, report: Reporter) -> str:
    warn(f"There is no model yet, so the starter is fetched: {models.STARTER}")
    return (await service.pull(models.STARTER, device, report)).name


def print_outcome(outcome: Outcome, *, with_evidence: bool = True) -> None:

    for notice in outcome.notices:
        warn(f"Note: {notice}")
    if outcome.status != "ok":
        warn(f"{inference.outcome_headline(outcome)}.")
        for name, value in inference.outcome_facts(outcome).items():
            warn(f"  {name}: {value}")
        warn(format_findings(outcome.findings) or "The cause is unknown.")
        if outcome.can_be_forced:
            warn("To load it all the same, add --force.")
        warn("To pack this for a bug report, run: dmlchat report --out report.zip")
    elif outcome.device:
        warn(f"[{' · '.join(inference.outcome_summary(outcome))}]")
        if with_evidence:
            warn(f"[{outcome.device.evidence}]")


def write_text(delta: inference.Delta) -> None:
    """Write a reply's text to standard output as it streams."""
    if isinstance(delta, inference.TextDelta):
        write(delta.text)


def _read_prompt(argument: str) -> str:
    text = read_text(sys.stdin.buffer, PROMPT_LIMIT_BYTES, "Standard input").rstrip() if argument == "-" else argument
    if not text.strip():
        raise UsageError('The prompt is empty. Give one, as in: dmlchat ask "What is the capital of France?"')
    return _checked(text)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError("An argument is not valid text in this terminal's encoding. Pipe it in, with -.") from error
    return text
