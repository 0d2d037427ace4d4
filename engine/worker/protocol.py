"""The messages between the supervisor and the worker, one JSON object a line.

Each request ends in exactly one of its Result or Failed, and every reply carries its request's id.
This module uses only the standard library, because the worker imports it.
"""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

PROTOCOL_VERSION = 3

Stage = Literal["start", "import", "load", "adapter", "generator", "prefill", "decode", "idle"]
Severity = Literal["verbose", "info", "warning", "error"]
OPTIMIZATIONS = {
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}
FinishReason = Literal["end", "max_tokens", "context", "stop_string", "stopped"]


@dataclass(frozen=True)
class Load:
    folder: str
    provider: str
    luid: int | None = None
    overlay: dict[str, Any] = field(default_factory=dict)  # merged into genai_config.json
    config: dict[str, Any] | None = None  # stands in for a genai_config.json that the runtime cannot parse
    graph: str | None = None  # a file that stands in for the model's graph, and shares its weights
    capture: bool = False  # switch the debug layers and the verbose logs on
    stamp: str = ""  # differs when the files have changed, which makes it another request
    pci_ids: list[int] | None = None  # the vendor's and the device's, for WebGPU
    provider_options: dict[str, str] = field(default_factory=dict)  # for WebGPU
    longest_piece: int | None = None  # of a prompt, that the device reads correctly
    id: int = 0


@dataclass(frozen=True)
class Activate:
    """Use this .onnx_adapter, or none, for the replies that follow."""

    file: str | None
    confirm: bool  # fail unless it changes the logits
    baseline: str | None = None  # the zeros that stand for no adapter, for a graph whose inputs have no defaults
    id: int = 0


@dataclass(frozen=True)
class ParseConfig:
    config: dict[str, Any]
    id: int = 0


@dataclass(frozen=True)
class QueryMachine:
    """Import the runtime without a model, and ask these GPUs for their feature levels."""

    luids: list[int]
    id: int = 0


@dataclass(frozen=True)
class Generate:
    tokens: list[int]
    search: dict[str, Any]  # the runtime's search options
    end_tokens: list[int]
    max_tokens: int | None = None
    chunk_tokens: int | None = None  # read the prompt in pieces of this size
    keep: bool = False  # use the generator of the last such request, and leave it for the next
    reuse: bool = True  # with `keep`, also what its KV cache holds of the prompt
    id: int = 0


@dataclass(frozen=True)
class Trace:
    """Take `steps` greedy steps, and save the logits of each as one .npy file."""

    tokens: list[int]
    steps: int
    search: dict[str, Any]
    file: str
    forced: list[int] | None = None  # follow these tokens instead of the model's own; not on DirectML
    id: int = 0


@dataclass(frozen=True)
class RunGraph:
    """Run any ONNX graph once, without GenAI. `feeds` and `results` are .npz files, in the order of their names."""

    graph: str
    folder: str  # where its external weights are
    provider: str
    gpu_index: int
    optimization: str
    inputs: list[str]
    feeds: str
    results: str
    pci_ids: list[int] | None = None  # as in Load
    id: int = 0


@dataclass(frozen=True)
class Cancel:
    id: int


@dataclass(frozen=True)
class Hello:
    protocol: int
    pid: int  # on Windows a venv's python.exe is a launcher, so the parent cannot know this
    id: int = 0


@dataclass(frozen=True)
class Entered:
    id: int
    stage: Stage


@dataclass(frozen=True)
class Loaded:
    id: int
    device_type: str
    luid: int | None  # of the Direct3D device that DirectML was given
    runtime: str


@dataclass(frozen=True)
class Rewound:
    """The kept generator serves this request, from so many tokens on."""

    id: int
    tokens: int


@dataclass(frozen=True)
class Prefilled:
    id: int
    tokens: int


@dataclass(frozen=True)
class Token:
    id: int
    token: int
    seconds: float  # since the request began, by the worker's clock


@dataclass(frozen=True)
class VideoMemory:
    id: int
    used_bytes: int
    budget_bytes: int


@dataclass(frozen=True)
class Finished:
    id: int
    reason: FinishReason


@dataclass(frozen=True)
class Traced:
    id: int
    tokens: list[int]


@dataclass(frozen=True)
class GraphRan:
    id: int
    outputs: list[str]


@dataclass(frozen=True)
class Activated:
    id: int


@dataclass(frozen=True)
class ConfigParsed:
    id: int
    unknown_keys: list[list[str]]


@dataclass(frozen=True)
class MachineQueried:
    id: int
    feature_levels: list[str]
    runtime: str | None
    import_error: str | None


@dataclass(frozen=True)
class Libraries:
    id: int
    versions: dict[str, str | None]  # by path


@dataclass(frozen=True)
class Layers:
    id: int
    came_on: dict[str, bool]  # by the source that their lines have in the log


@dataclass(frozen=True)
class Note:
    id: int
    source: str
    severity: Severity
    text: str


@dataclass(frozen=True)
class Failed:
    id: int
    message: str
    removed_reason: int = 0  # the device's HRESULT, if it has been removed


Work = Load | Activate | Generate | Trace | RunGraph | QueryMachine | ParseConfig
Request = Work | Cancel
Result = Loaded | Activated | Finished | Traced | GraphRan | MachineQueried | ConfigParsed
Reply = Result | Failed | Hello | Entered | Rewound | Prefilled | Token | VideoMemory | Libraries | Layers | Note

_MESSAGE_START = b'{"type":'
_KINDS = {kind.__name__: kind for kind in (*get_args(Request), *get_args(Reply))}


def encode(message: Request | Reply) -> bytes:
    return json.dumps({"type": type(message).__name__, **vars(message)}, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Any:
    fields = json.loads(line)
    return _KINDS[fields.pop("type")](**fields)


def split(line: bytes) -> tuple[bytes, Any]:
    """Whatever stands before a line's message, and the message: None if there is none, or a kill cut it short."""
    other, start, rest = line.partition(_MESSAGE_START)
    with contextlib.suppress(ValueError):
        return other, decode(start + rest)
    return other, None


def remove_key(config: Any, path: list[str]) -> bool:
    """Remove one of ConfigParsed's keys. False if it is not there."""
    for key in path[:-1]:
        config = config.get(key) if isinstance(config, dict) else None
    return isinstance(config, dict) and config.pop(path[-1], config) is not config
