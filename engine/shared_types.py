"""The types that the app and its worker process both use.

The worker imports this module beside any release of the runtime, so it needs only the standard library.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

# The steps of a run, in order. A bare graph has "run" in place of a reply's steps, and "idle" is between replies.
Stage = Literal["start", "import", "load", "adapter", "generator", "prefill", "decode", "run", "idle"]
Severity = Literal["verbose", "info", "warning", "error"]
LoopKind = Literal["in_memory", "queued", "compiled"]  # the modules in engine.worker.backends.direct
BackendName = Literal["direct", "genai"]
FinishReason = Literal["end", "max_tokens", "context", "stop_string", "stopped"]


@dataclass(frozen=True)
class Binding:
    """How the worker points the runtime at one device. The defaults mean the CPU.

    A device's provider fills this in, so the worker needs to know no provider by name.
    """

    genai_name: str | None = None  # the provider's name in GenAI's configuration
    genai_options: dict[str, str] = field(default_factory=dict)
    ort_name: str = "CPUExecutionProvider"  # the provider's name in plain ONNX Runtime
    allows_memory_pattern: bool = True  # whether ONNX Runtime may plan its allocations ahead
    plugin: str | None = None  # the Python package that holds the provider, if the runtime does not
    hardware_id: int | None = None  # the PCI device id by which a plug-in's GPU is chosen
    environment: dict[str, str] = field(default_factory=dict)  # variables to set before the plug-in loads
    uses_direct3d: bool = False  # whether there is a Direct3D device to watch, with its debug layers
    luid: int | None = None  # of the Direct3D GPU
    longest_chunk_tokens: int | None = None  # the longest prefill chunk that the device computes correctly

    @property
    def is_gpu(self) -> bool:
        return self.genai_name is not None


class LoopInput(StrEnum):
    """The inputs that engine.models.loop gives a decoder's graph. All are int32."""

    TOKENS = "loop/tokens"
    POSITIONS = "loop/positions"  # one for each token
    LAST = "loop/last"  # the position of the last token
    TOTAL = "loop/total"  # that position plus one
    ROWS = "loop/rows"  # the indices of the tokens whose logits are wanted


class FedInput(StrEnum):
    """Further inputs that some of our own graphs have. Each has a row for every token, which the host provides."""

    FEATURES = "fed/features"  # the embeddings of an image's tokens, which are negative in TOKENS
    SHIFTS = "fed/shifts"  # what is added to the position, for each axis of a rotation that follows an image's shape
    LOOKED_UP = "fed/looked_up"  # the token's row in a table that stays on the host


# On a GPU, the loop's inputs are packed into one vector, the state. Its header holds LAST, TOTAL, one row, and the
# latest tokens that the GPU chose by itself. Each token follows, with its position.
STATE = "loop/state"
SLOTS = "loop/slots"  # where in the state the tokens are, which for one number of tokens never changes
LATEST_TOKENS = 16
STATE_HEADER = 3 + LATEST_TOKENS
# A GPU that draws tokens has a vector of the temperature, top-p, a term that excludes each rank past top-k, and then a
# random number for each position.
MOST_DRAWN_FROM = 64
DRAW_SETTINGS = 2 + MOST_DRAWN_FROM
COLUMNS = "loop/columns"  # counts from 0: the positions in the cache that attention in standard operators looks at
LONGEST_IN_MEMORY_CHUNK, LONGEST_COMPILED_CHUNK = 128, 256  # in tokens
ROTATION, ROTATION_SIZE = "loop/rotation", 64  # the matrix of the CPU's quick prefill


@dataclass(frozen=True)
class Buffer:
    """An input or an output of a graph, for which a loop allocates memory."""

    name: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class StoredTensor(Buffer):
    """A weight that a loop uploads by itself, from an offset in one of the model's files."""

    location: str
    offset: int


@dataclass(frozen=True)
class RotatedWeight:
    """A quantised weight that the CPU's loop makes an 8-bit copy of, as the tensors `name` and `name`/scales."""

    name: str
    bits: int
    codes: StoredTensor
    scales: StoredTensor


@dataclass(frozen=True)
class Loop:
    """All that the backend `direct` needs to run a model on one provider. engine.models.loop makes it."""

    kind: LoopKind
    graphs: str  # a zip file of ONNX graphs, each named for its role in that loop
    weights_folder: str
    context: int
    position_limit: int  # how many positions the model can encode
    logits: Buffer
    caches: dict[str, Buffer]  # each KV cache's input, by the name of its output; the loop fills in the length
    lora: list[Buffer]  # on a GPU, the inputs for an adapter, which is padded with zeros to fit them
    weights: list[StoredTensor]
    rotated: list[RotatedWeight]
    carried: dict[str, Buffer]  # each recurrent state's input, by the name of its output
    fed: list[Buffer]  # the graph's FedInputs; the loop fills in the number of tokens
    host_table: list[StoredTensor]  # floats, or 8-bit codes and their scales
    has_experts: bool = False
