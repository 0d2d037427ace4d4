"""A Case holds all that is needed to repeat a run of a model. An Outcome holds what came of that run.

This module was released, and its types are stored in files, so fields are only ever added, each with a default.
"""

import random
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from engine.base.errors import UserError
from engine.base.formats import Document, JsonFormat
from engine.shared_types import BackendName
from engine.shared_types import FinishReason as FinishReason
from engine.shared_types import Severity as Severity

CASE_VERSION = 3  # earlier files read as they are; a new option needs no new number
OWN_DEFAULTS_FROM_VERSION = 3  # an earlier Case keeps the defaults that it had: see engine.models.defaults
SEED_LIMIT = 2**31  # the runtime takes a signed 32-bit seed

Backend = Literal["auto", "direct", "genai"]
Task = Literal["complete", "embed"]  # continue the messages' text as it stands; make a vector of each message
Status = Literal["ok", "error", "crash", "hang"]
Level = Literal["problem", "warning", "corrected"]  # the user can override a warning, but not a problem
Optimization = Literal["none", "basic", "extended", "all"]
LayerState = Literal[
    "not used",
    "not reached",
    "not available",
    "not switched on",
    "cannot be switched on in this release",
    "on, and silent",
    "on, with messages",
    "on, but unreadable",
    "replaced by Windows' own, which the debug layer needs",
]
# A relative error above this counts as wrong. fp16 rounding gives about 0.01 after thirty layers, and garbage about 1.
WRONG_FROM = 0.25
WRONG_STAGE = "result"  # the stage of an Outcome whose bare graph ran to its end, with a wrong result


class Image(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of an image file, which JSON holds in Base64."""

    name: str
    data: bytes

    def __repr__(self) -> str:
        return f"Image({self.name!r}, {len(self.data)} bytes)"


class ToolCall(msgspec.Struct, frozen=True):
    """A model's request to run one of the Case's tools. The message with its result names the `id`."""

    name: str
    arguments: dict[str, Any]
    id: str = ""


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    images: tuple[Image, ...] = ()  # which the model sees before the text
    tool_calls: tuple[ToolCall, ...] = ()  # the assistant's
    tool_call_id: str | None = None  # of the call whose result this is


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How a reply is to be generated, as the user gave it. None asks for the default: see engine.prompt.options."""

    context: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = msgspec.field(default_factory=lambda: random.randrange(SEED_LIMIT))
    repetition_penalty: float | None = None
    stop: tuple[str, ...] = ()
    optimization: Optimization | None = None  # how far ONNX Runtime optimises the graph
    share_buffer: bool | None = None  # whether to use one buffer for the past and the present KV cache
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: int | None = None  # report each token's log-probability, with those of this many alternatives
    json_schema: dict[str, Any] | None = None  # the reply is JSON that follows this schema
    guess_ahead: bool | None = None  # with the backend `direct` on the CPU: see engine.worker.guessing
    quick_prefill: bool | None = None  # likewise: see engine.models.loop.quick_prefill
    think: bool | None = None  # whether a model that can is to think before it answers; None leaves it to the template
    tools: list[dict[str, Any]] | None = None  # that the model may call, each as OpenAI's API describes a function
    must_call: tuple[str, ...] = ()  # the reply consists of calls of these tools: see engine.prompt.grammar
    single_call: bool | None = None  # the reply ends with its first tool call
    task: Task | None = None  # None is a reply to the messages, through the model's chat template
    # Whether what does not fit the context is left out or refused. None leaves out a chat's oldest messages, but cuts
    # no text that is to be embedded.
    trim: bool | None = None


class ModelRef(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Names a Case's model, with enough detail to find the same files on another computer."""

    name: str  # a library name or a path
    source: str | None = None  # the hub repository, with its subfolder
    revision: str | None = None
    precision: str | None = None
    files: dict[str, str] = {}  # file name to SHA-256


class BareGraph(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Makes a Case one run of the ONNX file that its model names, on plain ONNX Runtime: see engine.graphs.cases."""

    shapes: dict[str, list[Annotated[int, msgspec.Meta(ge=0)]]] = {}  # by input; the others are searched for
    inputs: str | None = None  # the path of an .npz file with real values; the others are made up
    integers: Annotated[int, msgspec.Meta(ge=0, le=1)] = 1  # the value that made-up integers have
    tolerance: Annotated[float, msgspec.Meta(ge=0)] = WRONG_FROM  # the relative error that still counts as right


class Case(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What to run: a model, a device, a release of the runtime, a backend, the options and the messages."""

    version: int = CASE_VERSION
    runtime: str | None = None  # the release of the runtime: see engine.runtimes
    backend: Backend = "genai"  # Cases from before there was a choice name none, and ran on GenAI
    device: str = "auto"
    model: ModelRef
    adapter: str | None = None  # a library name or a path
    options: Options = msgspec.field(default_factory=Options)
    messages: list[Message] = []
    # Stands in for messages that were kept private: the run then reads filler text of this many tokens.
    prompt_tokens: Annotated[int, msgspec.Meta(ge=1, le=400_000)] | None = None
    graph: BareGraph | None = None


class DeviceInUse(msgspec.Struct, frozen=True):
    """The device that the worker was seen to use. Unless `verified` is set, it is only the one that was asked for."""

    id: str
    name: str
    provider: str
    evidence: str
    verified: bool = False
    luid: str | None = None


class ExitStatus(msgspec.Struct, frozen=True):
    """How a worker process ended."""

    code: int  # as the operating system gave it; on POSIX, minus the signal number
    name: str
    meaning: str

    def __str__(self) -> str:
        return f"{self.name}: {self.meaning}"


class LogLine(msgspec.Struct, frozen=True):
    seconds: float  # since the worker started
    source: str
    severity: Severity
    text: str

    def __str__(self) -> str:
        return f"{self.seconds:9.3f} {self.severity:7} {self.source:11} {self.text}"


class Finding(msgspec.Struct, frozen=True):
    """A known cause of a failure, or a problem that a check found, and what to do about it."""

    id: str
    title: str
    cause: str
    fix: str
    affects: str = ""
    link: str = ""
    evidence: str = ""
    level: Level = "problem"
    actions: list[str] = []  # what a front end may offer as a button: see engine.diagnostics.fixes


class Crash(msgspec.Struct, frozen=True):
    """Where a process crashed. Only a debugger learns the module, so that is known only on Windows, with capture on."""

    python_stack: list[str]
    code: str | None = None
    module: str | None = None
    offset: str | None = None
    native_stack: list[str] = []  # each frame as module+offset, the innermost first


class Layer(msgspec.Struct, frozen=True):
    """Whether one of Windows' debug layers was on during a run, and whether it reported anything."""

    source: str  # what its lines in the log have as their source
    name: str
    state: LayerState


class Candidate(msgspec.Struct, frozen=True):
    """A token, and the natural logarithm of the probability that the model gave it, before any sampling option."""

    token: str
    id: int
    logprob: float


class TokenLogprobs(Candidate, frozen=True):
    """A token of a reply, with the likeliest tokens for its place."""

    top: list[Candidate]


class Outcome(msgspec.Struct, kw_only=True):
    """What came of running a Case. engine.inference.outcome_builder makes it, and the engine never changes it after.

    The class itself is not frozen, because it was released with fields that programs can assign.
    """

    status: Status = "ok"
    stage: str = "start"  # the last one reached: see engine.shared_types.Stage
    text: str = ""
    finish_reason: FinishReason | None = None
    model: str | None = None
    runtime: str | None = None
    device: DeviceInUse | None = None
    adapter: str | None = None
    context: int | None = None
    search: dict[str, Any] = {}  # the options as the runtime got them
    prompt_tokens: int = 0
    reused_tokens: int = 0  # how many of the prompt's tokens were in the KV cache already
    left_out: int = 0  # how many of the oldest messages did not fit the context
    output_tokens: int = 0
    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    error: str | None = None
    exit: ExitStatus | None = None
    crash: Crash | None = None
    blocked: bool = False  # the check refused the model, so no worker loaded it
    device_lost: bool = False
    notices: list[str] = []  # what was corrected or left out on the way
    findings: list[Finding] = []
    libraries: dict[str, str | None] = {}  # the version of each native library in the worker, by path
    layers: list[Layer] = []  # with capture on
    nodes: dict[str, int] = {}  # with capture on: how many graph nodes each execution provider ran
    log: list[LogLine] = []
    # Whether the reply starts inside the model's thinking, because the prompt opened it. For a continued reply, this is
    # about the start of the whole reply. It is None if no prompt was made, and in an Outcome of the first release.
    began_in_thinking: bool | None = None
    backend: BackendName | None = None  # None if the run ended before one was chosen, and in older Outcomes
    backend_reason: str | None = None
    logprobs: list[TokenLogprobs] = []  # if the option asks for them
    # The parts of `text`, without the markers around them.
    thinking: str = ""
    answer: str = ""
    tool_calls: list[ToolCall] = []
    thinking_tokens: int = 0  # how many of `output_tokens` came before the answer began
    stop_string: str | None = None  # the one that ended the reply
    embeddings: list[list[float]] = []  # for the task "embed": a vector of length 1 for each message

    @property
    def can_be_forced(self) -> bool:
        """Whether the check blocked the model only with warnings, which the user may override."""
        return self.blocked and all(finding.level != "problem" for finding in self.findings)

    def reset(self, notice: str) -> None:
        """Clear all but the model's name, and keep `notice`. Only programs written for the first release use this."""
        fresh = Outcome(model=self.model, notices=[notice])
        for name in self.__struct_fields__:
            setattr(self, name, getattr(fresh, name))


CASE_FORMAT = JsonFormat(Case, CASE_VERSION)


def read_case(path: Path) -> Case:
    """Read a Case file. One that sets an option which this release lacks is refused, as it would run differently."""

    def refuse_unknown_options(case: Document) -> None:
        if unknown := take_unknown_options(case):
            raise UserError(
                f"{path} sets the unknown option {', '.join(unknown)}. Correct the spelling, or update DML Chat if a "
                "newer version saved the file."
            )

    return CASE_FORMAT.read(path, refuse_unknown_options)


def take_unknown_options(case: object) -> list[str]:
    """Remove from a parsed Case the options that this release does not know, and name those that had a value."""
    options = case.get("options") if isinstance(case, dict) else None
    if not isinstance(options, dict):
        return []
    unknown = {name: options.pop(name) for name in list(options) if name not in Options.__struct_fields__}
    return [name[:100] for name, value in unknown.items() if value is not None]
