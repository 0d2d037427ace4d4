"""The `dmlchat ask` command, and the options and output that `chat` and `replay` share with it."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine import base, inference, models, prompt
from engine.base import Reporter, UsageError
from ui.cli.output import device_option, format_findings, json_option, print_json, runtime_option, warn, write
from ui.cli.running import on_ctrl_c, with_service

if TYPE_CHECKING:
    from engine.case import Outcome
    from engine.service import Service

PROMPT_LIMIT_BYTES = 8 * 2**20
_INPUT = "Standard input"

model_option = click.option(
    "--model",
    metavar="NAME|PATH",
    help="Default: the model last chosen in the window. If the library is empty, the starter model is downloaded.",
)
force_option = click.option("--force", is_flag=True, help="Load the model even if 'dmlchat check' warns about it.")
_REPLY_OPTIONS = (
    click.option("--adapter", metavar="NAME|PATH", help="A LoRA adapter: see 'dmlchat adapters'."),
    click.option("--system", metavar="TEXT", help="A system prompt. Default: only what the model's template adds."),
    click.option("--max-tokens", type=int, help="End the reply after this many tokens."),
    click.option(
        "--context",
        type=int,
        help="The most tokens for the prompt and the reply together. Default: 4096, or the model's limit if lower.",
    ),
    click.option(
        "--temperature",
        type=float,
        help="0 always takes the likeliest token. Default: the model's own setting, which for most models is 0.",
    ),
    click.option("--top-k", type=int, help="Sample among this many likeliest tokens. 0 means no limit."),
    click.option("--top-p", type=float, help="Sample among the likeliest tokens whose probabilities add up to this."),
    click.option("--repetition-penalty", type=float, help="Above 1, tokens that were used already are less likely."),
    click.option("--stop", metavar="TEXT", multiple=True, help="End the reply before this text. Can be repeated."),
    click.option("--seed", type=int, help="The seed for sampling. Default: a random one, which is recorded."),
)


def reply_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add the options that shape a reply, such as --temperature, to a command."""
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
@click.option(
    "--save-case",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Save the model, options and messages as a Case file, which 'dmlchat replay' runs again.",
)
@force_option
@click.option("--capture", is_flag=True, help="Switch on the debug layers and verbose logs. Add --json to see the log.")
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
    """Answer PROMPT, and print the reply as it is written.

    If PROMPT is -, it is read from standard input. Ctrl+C stops the reply.
    """

    from engine.case import Case, Message, ModelRef, Options  # slow to import, and `dmlchat --help` does without it

    given, question = chosen(given), _read_prompt(question)
    prompt.require_few(len(files))
    messages = [Message("system", system)] if (system := given.pop("system", "")) else []
    attachments = [prompt.read_attachment(file) for file in files]
    for notice in filter(None, (attachment.notice for attachment in attachments)):
        warn(f"Note: {notice}")
    messages.append(Message("user", prompt.with_attachments(question, attachments)))
    prompt.require_short(messages[-1].content)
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
            if save_case:  # saved last, because the run may download or convert the files that the Case hashes
                base.save_json(save_case, await service.pin(case))

    outcome = with_service(work)
    if is_interrupted(outcome):
        raise click.Abort
    if as_json:
        print_json(outcome)
    else:
        write("\n" if outcome.text else "")
        print_outcome(outcome)
    return 0 if outcome.status == "ok" else 1


def is_interrupted(outcome: Outcome) -> bool:
    """Return whether Ctrl+C came before the reply began, so that the command has no result."""
    return outcome.finish_reason == "stopped" and not outcome.output_tokens


def chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Return only those reply options that the user gave. Text that is not valid Unicode raises a UsageError."""
    for text in given["system"] or "", *given["stop"]:
        _checked(text)
    return {name: value for name, value in given.items() if value not in (None, ())}


async def fetch_starter(service: Service, device: str, report: Reporter) -> str:
    """Download the starter model for a user who has no model yet, and return its name in the library."""
    warn(f"There is no model yet, so the starter model is being downloaded: {models.STARTER}")
    return (await service.pull(models.STARTER, device, report)).name


def print_outcome(outcome: Outcome, *, with_evidence: bool = True) -> None:
    """Print on standard error how a run ended: its notices, and then its speed or the cause of its failure.

    `with_evidence` adds a line that says how we know which device ran the model.
    """
    for notice in outcome.notices:
        warn(f"Note: {notice}")
    if outcome.status != "ok":
        warn(f"{inference.outcome_headline(outcome)}.")
        for name, value in inference.outcome_facts(outcome).items():
            warn(f"  {name}: {value}")
        warn(format_findings(outcome.findings) or "The cause is unknown.")
        if outcome.can_be_forced:
            warn("To load it anyway, add --force.")
        warn("To pack this for a bug report, run: dmlchat report --out report.zip")
    elif outcome.device:
        warn(f"[{' · '.join(inference.outcome_summary(outcome))}]")
        if with_evidence:
            warn(f"[{outcome.device.evidence}]")


def write_text(delta: inference.Delta) -> None:
    """Write a reply's text to standard output as it streams."""
    if isinstance(delta, inference.TextDelta):
        write(delta.text)


def decode_input(data: bytes) -> str:
    """Return the text of what was read from standard input, and say so if its encoding had to be guessed."""
    text, code_page = base.decode_text(base.read_limited(io.BytesIO(data), PROMPT_LIMIT_BYTES, _INPUT), _INPUT)
    if code_page:
        warn(f"Note: {_INPUT} was read as {code_page}. If that is wrong, send it as UTF-8.")
    return text


def _read_prompt(argument: str) -> str:
    text = decode_input(sys.stdin.buffer.read(PROMPT_LIMIT_BYTES + 1)).rstrip() if argument == "-" else argument
    if not text.strip():
        raise UsageError('The prompt is empty. Give one, as in: dmlchat ask "What is the capital of France?"')
    return _checked(text)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            "An argument is not valid text in this terminal's encoding. Give - as the prompt, and pipe the text in."
        ) from error
    return text
