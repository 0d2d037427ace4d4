"""A Case holds all that is needed to repeat a run. An Outcome holds what came of it."""

import random
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from engine.base.files import read_json
from engine.worker.protocol import FinishReason, Severity

CASE_VERSION = 2  # 2 added options, so a file of format 1 reads as it is
SEED_LIMIT = 2**31  # the runtime takes a signed 32-bit seed

Status = Literal["ok", "error", "crash", "hang"]
Level = Literal["problem", "warning", "corrected"]  # a warning can be overridden
Optimization = Literal["none", "basic", "extended", "all"]
LayerState = Literal[
    "not used", "not reached", "not available", "on, and silent", "on, with messages", "on, but unreadable"
]


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "user", "assistant"]
    content: str


class Options(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """As the user gave them. None asks for the default, which engine.prompt.options works out."""

    context: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = msgspec.field(default_factory=lambda: random.randrange(SEED_LIMIT))
    repetition_penalty: float | None = None
    stop: tuple[str, ...] = ()
    optimization: Optimization | None = None  # of the graph
    share_buffer: bool | None = None  # one buffer for the past and the present KV cache


class ModelRef(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str  # a library name or a path
    source: str | None = None  # the hub repository, with its subfolder
    revision: str | None = None
    precision: str | None = None
    files: dict[str, str] = {}  # file name to SHA-256


class Case(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    version: int = CASE_VERSION
    runtime: str | None = None  # the onnxruntime-genai release: see engine.runtimes
    device: str = "auto"
    model: ModelRef
    adapter: str | None = None  # a library name or a path
    options: Options = msgspec.field(default_factory=Options)
    messages: list[Message] = []
    # Stands in for messages that were kept private: the run uses filler.
    prompt_tokens: Annotated[int, msgspec.Meta(ge=1, le=400_000)] | None = None


class DeviceInUse(msgspec.Struct, frozen=True):
    """What the worker was seen to use. Without `verified`, this is only what it was asked to use."""

    id: str
    name: str
    provider: str
    evidence: str
    verified: bool = False
    luid: str | None = None


class ExitStatus(msgspec.Struct, frozen=True):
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
    """Only a debugger learns the module, so it is known on Windows, with capture on."""

    python_stack: list[str]
    code: str | None = None
    module: str | None = None
    offset: str | None = None


class Layer(msgspec.Struct, frozen=True):
    source: str  # of its lines in the log
    name: str
    state: LayerState


class Outcome(msgspec.Struct, kw_only=True):
    status: Status = "ok"
    stage: str = "start"  # the last one reached: see engine.worker.protocol.Stage
    text: str = ""
    finish_reason: FinishReason | None = None
    model: str | None = None
    runtime: str | None = None
    device: DeviceInUse | None = None
    adapter: str | None = None
    context: int | None = None
    search: dict[str, Any] = {}  # the options as the runtime got them
    prompt_tokens: int = 0
    left_out: int = 0  # how many of the oldest messages did not fit the context
    output_tokens: int = 0
    first_token_seconds: float | None = None
    tokens_per_second: float | None = None
    error: str | None = None
    exit: ExitStatus | None = None
    crash: Crash | None = None
    blocked: bool = False  # by the check, before any worker loaded it
    device_lost: bool = False
    notices: list[str] = []  # what was corrected or left out on the way
    findings: list[Finding] = []
    libraries: dict[str, str | None] = {}  # the native ones that the worker had loaded: path to version
    layers: list[Layer] = []  # with capture on
    nodes: dict[str, int] = {}  # with capture on: how many each execution provider got
    log: list[LogLine] = []

    @property
    def can_be_forced(self) -> bool:
        return self.blocked and all(finding.level != "problem" for finding in self.findings)

    def reset(self, notice: str) -> None:
        """Start over, for a second attempt."""
        fresh = Outcome(model=self.model, notices=[notice])
        for name in self.__struct_fields__:
            setattr(self, name, getattr(fresh, name))


def read_case(path: Path) -> Case:
    return read_json(path, Case, version=CASE_VERSION)
