"""The messages between the app and its worker process, one JSON object a line.

The app sends requests. The worker answers each with any number of updates, and then with exactly one Result or Failed.
Every response carries the id of its request. This module needs only the standard library, as the worker imports it.
"""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any, get_args

from engine.shared_types import (
    BackendName,
    Binding,
    Buffer,
    FinishReason,
    Loop,
    RotatedWeight,
    Severity,
    Stage,
    StoredTensor,
)

PROTOCOL_VERSION = 8
ADAPTER_TEST_CONTEXT = 16  # the room in which a worker confirms that an adapter has an effect

Logprobs = list[tuple[int, float]]  # a token and then its likeliest alternatives, each with its log-probability

OPTIMIZATIONS = {  # ONNX Runtime's name for each of a Case's optimisation levels
    "none": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "all": "ORT_ENABLE_ALL",
}


@dataclass(frozen=True)
class Load:
    """Load a model. A worker does this once in its life."""

    folder: str
    binding: Binding = field(default_factory=Binding)
    backend: BackendName = "genai"
    loop: Loop | None = None  # for the backend `direct`, which takes only the session options from the fields below
    overlay: dict[str, Any] = field(default_factory=dict)  # merged into genai_config.json
    config: dict[str, Any] | None = None  # stands in for a genai_config.json that the runtime cannot parse
    graph: str | None = None  # a file that stands in for the model's graph, and shares its weights
    capture: bool = False  # switch the debug layers and the verbose logs on
    pooling: str | None = None  # for an embedding model, whose `graph` needs no backend: see engine.worker.encoder
    stamp: str = ""  # changes when the model's files do, so that the app knows to load them again
    id: int = 0

    @property
    def session_options(self) -> dict[str, Any]:
        """ONNX Runtime's options for the model's session, named as in genai_config.json."""
        return dict(self.overlay.get("model", {}).get("decoder", {}).get("session_options", {}))


@dataclass(frozen=True)
class Activate:
    """Use this .onnx_adapter file, or no LoRA adapter, for the replies that follow."""

    file: str | None
    confirm: bool  # fail unless the adapter changes the logits
    baseline: str | None = None  # the zeros that stand for no adapter, for a graph whose inputs have no defaults
    id: int = 0


@dataclass(frozen=True)
class ParseConfig:
    """Find the keys of a genai_config.json that this release of GenAI does not know."""

    config: dict[str, Any]
    id: int = 0


@dataclass(frozen=True)
class QueryMachine:
    """Import the runtime without loading a model, and ask these GPUs for their Direct3D feature levels."""

    luids: list[int]
    catalog: bool = False  # also ask Windows ML for the vendors' providers
    id: int = 0


@dataclass(frozen=True)
class Extras:
    """The options of a reply that GenAI lacks. With any of them, our own sampler chooses the tokens."""

    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None  # send each token's log-probability, and those of this many alternatives
    guess_ahead: bool = False
    grammar: str | None = None  # in llguidance's form
    tokenizer: str = ""  # the path of tokenizer.json, for the grammar
    begun: str = ""  # the start of the reply, if the prompt holds it


@dataclass(frozen=True)
class Tile:
    """An image, or a part of one, that the vision tower turns into the embeddings of a run of the prompt's tokens."""

    start: int
    rows: int
    columns: int
    key: str  # a hash of `inputs`
    inputs: str = field(repr=False)  # those of the tower, as an .npz file in Base64

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True)
class Generate:
    """Read a prompt and write a reply, sending each token as it comes."""

    tokens: list[int]
    search: dict[str, Any]  # GenAI's search options
    end_tokens: list[int]
    max_tokens: int | None = None
    chunk_tokens: int | None = None  # read the prompt in chunks of this size
    keep: bool = False  # take over the KV cache of the last such request, and leave it for the next
    reuse: bool = True  # with `keep`, skip the part of the prompt that the cache holds already
    repetition_penalty: float = 1.0  # the one in effect, which is the model's own unless `search` sets one
    extras: Extras | None = None
    tiles: list[Tile] = field(default_factory=list)
    parking_bytes: int = 0  # with `keep`, the memory in which the KV caches of other conversations may wait
    id: int = 0


@dataclass(frozen=True)
class Embed:
    """Make the vector of each text, and send them in batches."""

    texts: list[list[int]]
    id: int = 0


@dataclass(frozen=True)
class Trace:
    """Take `steps` greedy steps, and save the logits of all of them as one .npy file."""

    tokens: list[int]
    steps: int
    search: dict[str, Any]
    file: str
    forced: list[int] | None = None  # follow these tokens instead of the model's own; GenAI on DirectML cannot
    chunk_tokens: int | None = None
    id: int = 0


@dataclass(frozen=True)
class RunGraph:
    """Run any ONNX graph once, without GenAI. `feeds` and `results` are .npz files, in the order of their names."""

    graph: str
    folder: str  # where the graph's external weights are
    binding: Binding
    optimization: str
    inputs: list[str]
    feeds: str
    results: str
    capture: bool = False
    id: int = 0


@dataclass(frozen=True)
class Cancel:
    """Finish the Generate or the Embed with this id after the token or the chunk that is under way."""

    id: int


@dataclass(frozen=True)
class Hello:
    """The worker's first message."""

    protocol: int
    pid: int  # on Windows a venv's python.exe is a launcher, so the app cannot know this by itself
    id: int = 0


@dataclass(frozen=True)
class Entered:
    """The worker is about to begin this stage. If it dies, this says where."""

    id: int
    stage: Stage


@dataclass(frozen=True)
class Loaded:
    id: int
    device_type: str
    luid: int | None  # on Windows, of the GPU that the runtime was seen to use
    runtime: str


@dataclass(frozen=True)
class Reused:
    """The kept KV cache serves this request, and holds this many of the prompt's tokens already."""

    id: int
    tokens: int


@dataclass(frozen=True)
class Prefilled:
    """This many of the prompt's tokens have been read."""

    id: int
    tokens: int


@dataclass(frozen=True)
class Token:
    id: int
    token: int
    seconds: float  # since the request began, by the worker's clock
    logprobs: Logprobs | None = None


@dataclass(frozen=True)
class Embedded:
    """The vectors of some of the texts, by their indices."""

    id: int
    indices: list[int]
    vectors: list[list[float]]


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
    luid: int | None = None  # of the Direct3D device that DirectML was given


@dataclass(frozen=True)
class Activated:
    id: int


@dataclass(frozen=True)
class ConfigParsed:
    id: int
    unknown_keys: list[list[str]]  # each as the path of keys that leads to it


@dataclass(frozen=True)
class MachineQueried:
    id: int
    feature_levels: list[str]
    runtime: str | None
    import_error: str | None
    providers: dict[str, str] | None = None  # the state of each, by its name


@dataclass(frozen=True)
class Libraries:
    """The native libraries that the worker has loaded so far."""

    id: int
    versions: dict[str, str | None]  # by path


@dataclass(frozen=True)
class Layers:
    """Whether each debug layer came on when the worker asked for it."""

    id: int
    came_on: dict[str, bool]  # by the source that the layer's lines have in the log


@dataclass(frozen=True)
class Note:
    """A line for the log that the worker fetched itself, such as a message of a debug layer."""

    id: int
    source: str
    severity: Severity
    text: str


@dataclass(frozen=True)
class Failed:
    id: int
    message: str
    removed_reason: int = 0  # the device's HRESULT, if it has been removed


Work = Load | Activate | Generate | Embed | Trace | RunGraph | QueryMachine | ParseConfig
Request = Work | Cancel
Result = Loaded | Activated | Finished | Traced | GraphRan | MachineQueried | ConfigParsed
Update = Entered | Reused | Prefilled | Token | Embedded | VideoMemory | Libraries | Layers | Note
Response = Result | Failed | Hello | Update

_MESSAGE_START = b'{"type":'
_KINDS = {kind.__name__: kind for kind in (*get_args(Request), *get_args(Response))}


def encode(message: Request | Response) -> bytes:
    fields = {"type": type(message).__name__, **vars(message)}
    return json.dumps(fields, separators=(",", ":"), default=vars).encode() + b"\n"


def decode(line: bytes) -> Any:
    fields = json.loads(line)
    if "binding" in fields:
        fields["binding"] = Binding(**fields["binding"])
    if fields.get("extras"):
        fields["extras"] = Extras(**fields["extras"])
    if "tiles" in fields:
        fields["tiles"] = [Tile(**each) for each in fields["tiles"]]
    if fields.get("loop"):
        fields["loop"] = _loop(fields["loop"])
    return _KINDS[fields.pop("type")](**fields)


def _loop(fields: dict[str, Any]) -> Loop:
    rotated = [
        RotatedWeight(each["name"], each["bits"], StoredTensor(**each["codes"]), StoredTensor(**each["scales"]))
        for each in fields["rotated"]
    ]
    parts: dict[str, Any] = {
        "logits": Buffer(**fields["logits"]),
        **{key: {name: Buffer(**each) for name, each in fields[key].items()} for key in ("caches", "carried")},
        **{key: [Buffer(**each) for each in fields[key]] for key in ("lora", "fed")},
        **{key: [StoredTensor(**each) for each in fields[key]] for key in ("weights", "host_table")},
        "rotated": rotated,
    }
    return Loop(**fields | parts)


def split(line: bytes) -> tuple[bytes, Any]:
    """Return whatever a crash printed before a line's message, and the message, or None if it is missing or cut."""
    other, start, rest = line.partition(_MESSAGE_START)
    with contextlib.suppress(ValueError):
        return other, decode(start + rest)
    return other, None


def remove_key(config: Any, path: list[str]) -> bool:
    """Remove one of ConfigParsed's keys from a configuration, and return whether it was there."""
    for key in path[:-1]:
        config = config.get(key) if isinstance(config, dict) else None
    return isinstance(config, dict) and config.pop(path[-1], config) is not config
