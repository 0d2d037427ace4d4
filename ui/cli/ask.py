"""The `dmlchat ask` command, and the options and output that `chat` and `replay` share with it."""

from __future__ import annotations

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from engine import base, chats, inference, models, prompt
from engine.base import Reporter, UsageError, UserError, describe
from ui.cli.aids import TurnPrinter, aid_options, aids_for, fields_of_turn, print_sources
from ui.cli.backends import backend_option, check_backends
from ui.cli.output import (
    device_option,
    fields_of,
    format_findings,
    json_option,
    option_group,
    print_json,
    runtime_option,
    warn,
    write,
)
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
reply_options = option_group(
    click.option("--adapter", metavar="NAME|PATH", help="A LoRA adapter: see 'dmlchat adapters'."),
    click.option("--system", metavar="TEXT", help="A system prompt. Default: only what the model's template adds."),
    click.option("--max-tokens", type=int, help="End the reply after this many tokens."),
    click.option(
        "--context",
        type=int,
        help="The most tokens for the prompt and the reply together. Default: as many as the memory allows.",
    ),
    click.option(
        "--temperature",
        type=float,
        help="0 always takes the likeliest token. Default: the model's own setting, or else 0.",
    ),
    click.option("--top-k", type=int, help="Sample among this many likeliest tokens. 0 means no limit."),
    click.option("--top-p", type=float, help="Sample among the likeliest tokens whose probabilities add up to this."),
    click.option("--repetition-penalty", type=float, help="Above 1, tokens that were used already are less likely."),
    click.option("--min-p", type=float, help="Sample among the tokens at least this share as likely as the likeliest."),
    click.option(
        "--presence-penalty", type=float, help="Up to 2: how much less likely a token is once it was written."
    ),
    click.option("--frequency-penalty", type=float, help="The same, for each time that the token was written."),
    click.option(
        "--logprobs",
        type=int,
        metavar="N",
        help="With --json, give each token's log-probability, and those of the N likeliest tokens for its place.",
    ),
    click.option(
        "--json-schema",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Make the reply JSON that follows the schema in FILE.",
    ),
    click.option(
        "--think",
        type=click.Choice(["on", "off"]),
        help="Whether a model that can is to think before it answers. Default: what its chat template does.",
    ),
    click.option("--stop", metavar="TEXT", multiple=True, help="End the reply before this text. Can be repeated."),
    click.option("--seed", type=int, help="The seed for sampling. Default: a random one, which is recorded."),
    backend_option("Default: the window's setting, which at first is auto."),
    click.option(
        "--guess-ahead/--no-guess-ahead",
        default=None,
        help="On the CPU, guess tokens from the chat and check them at once. It speeds up rewriting a text, but can "
        "change the reply. Default: the window's setting, which at first is off.",
    ),
    click.option(
        "--quick-prefill/--no-quick-prefill",
        default=None,
        help="On the CPU, read prompts with a second copy of the weights. It is faster, but takes more memory and can "
        "change the reply. Default: the window's setting, which at first is off.",
    ),
)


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
    help="Attach text, code, a PDF, an Office file, a web page, a small folder, or an image for a model that can see. "
    "What does not fit the context is searched. Can be repeated.",
)
@aid_options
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
    allow_tools: bool,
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

    from msgspec.structs import replace  # slow to import, and `dmlchat --help` does without it

    overrides = take_overrides(given)
    given, question = chosen(given), _read_prompt(question)
    settings, attachments = chats.ChatSettings(**given), _read_files(files)
    prompt.require_short(prompt.with_attachments(question, attachments))

    async def work(service: Service, report: Reporter) -> Outcome:
        service.host.options.capture = capture
        name = model if model is not None else service.default_model()
        usual, aids = replace(service.settings.values, **overrides), aids_for(service, given, allow_tools)
        options = prompt.with_speed_settings(settings.options(), usual)
        notice = inference.on_named_release(usual.backend, runtime) if runtime and "backend" not in overrides else None
        request = chats.TurnRequest(
            model=models.STARTER if name is None else name,
            backend="genai" if notice else usual.backend,
            device=device,
            adapter=adapter,
            system=settings.system,
        )
        turn = chats.Turn(prompt=question, attachments=tuple(attachments), request=request.with_options(options))
        tree = chats.Tree(chats.Chat(turns=[turn]))
        answerer = chats.Answerer(service.host, tree, turn, settings, aids, force=force, runtime=runtime)
        try:
            prompt.validate(options)
            if runtime:
                await service.add_runtime(runtime, report)
            if name is None:
                await fetch_starter(service, device, report)
            with on_ctrl_c(answerer.cancel):
                outcome = await answerer.run(TurnPrinter(turn, aids, is_silent=as_json))
            outcome = replace(outcome, notices=[*filter(None, [notice]), *outcome.notices])
        finally:
            if save_case:  # saved last, because the run may download or convert the files that the Case hashes
                case = answerer.reply.case_as_it_ran() if answerer.reply else answerer.case()
                base.save_json(save_case, await service.pin(replace(case, runtime=runtime)))
        if is_interrupted(outcome):
            return outcome
        if as_json:
            print_json(fields_of(outcome) | fields_of_turn(answerer, turn))
        else:
            write("\n" if turn.reply else "")
            print_sources(turn)
            print_outcome(outcome)
        if name is None and outcome.status == "ok":
            await offer_stronger_model(service, device)
        await check_backends(service, outcome)
        return outcome

    outcome = with_service(work)
    if is_interrupted(outcome):
        raise click.Abort
    return 0 if outcome.status == "ok" else 1


def refusal(message: str, model: str | None = None) -> dict[str, Any]:
    """Return what --json prints for a message that was refused, with the same fields as for one that was answered."""
    return fields_of(inference.refused_outcome(message, model)) | {"sources": []}


def is_interrupted(outcome: Outcome) -> bool:
    """Return whether Ctrl+C came before the reply began, so that the command has no result."""
    return outcome.finish_reason == "stopped" and not outcome.output_tokens


def chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Return only those reply options that the user gave. Text that is not valid Unicode raises a UsageError."""
    for text in given["system"] or "", *given["stop"]:
        _checked(text)
    schema = given["json_schema"] and prompt.read_schema(given["json_schema"])
    parsed = {"json_schema": schema, "think": given["think"] and given["think"] == "on"}
    return {name: value for name, value in (given | parsed).items() if value not in (None, ())}


def take_overrides(given: dict[str, Any]) -> dict[str, Any]:
    """Remove the options that stand in for one of the app's settings, and return those that the user gave."""
    taken = {name: given.pop(name) for name in ("backend", "guess_ahead", "quick_prefill")}
    return {name: value for name, value in taken.items() if value is not None}


async def fetch_starter(service: Service, device: str, report: Reporter) -> str:
    """Download the starter model for a user who has no model yet, and return its name in the library."""
    warn(f"There is no model yet, so the starter model is being downloaded: {models.STARTER}")
    return (await service.pull(models.STARTER, device, report)).name


async def offer_stronger_model(service: Service, device: str) -> None:
    """Tell a user who has only the starter which model would suit the device better."""

    def find() -> models.Offer | None:
        return models.step_up(service.device(device), service.budget_bytes(device), service.library.models())

    if offer := await base.off_loop(find):
        size = base.format_bytes(offer.download_bytes)
        warn(
            f"The starter is very small. {offer.name} ({size}) answers far better: dmlchat models pull {offer.address}"
        )


def print_outcome(outcome: Outcome, *, with_evidence: bool = True) -> None:
    """Print on standard error how a run ended: its notices, and then its speed or the cause of its failure.

    `with_evidence` adds lines that say how we know which device ran the model, and why on that backend.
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
            if outcome.backend:
                warn(f"[Backend: {outcome.backend}. {outcome.backend_reason}]")


def _read_files(paths: tuple[Path, ...]) -> list[prompt.Attachment]:
    """Read the attachments. A file inside a folder that cannot be read is left out, with a note."""
    files: list[tuple[Path, bool]] = []
    for path in paths:
        if (inside := prompt.files_to_attach(path) if path.is_dir() else [path]) is None:
            raise UserError(f"{path} has too many files to attach. Index it first: dmlchat collections add FOLDER")
        files += [(file, file is path) for file in inside]
    prompt.require_few(len(files))
    attachments = []
    for file, is_named in files:
        try:
            attachments.append(prompt.read_attachment(file))
        except (UserError, OSError) as error:
            if is_named or len(files) == 1:
                raise
            warn(f"Note: {describe(error)}")
    for notice in filter(None, (attachment.notice for attachment in attachments)):
        warn(f"Note: {notice}")
    return attachments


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
