"""What a model family states about itself. Anything that it leaves out is as in Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.models.convert.config import Config
from engine.models.convert.description import Decoder
from engine.models.convert.tensor import Tensors
from engine.models.traits import Sampling

Keys = Mapping[str, Any]  # a GGUF file's metadata, without the architecture's name at the start of each key

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to read one family. Its tensors get the names that engine.models.convert.sources.naming describes."""

    title: str
    model_types: tuple[str, ...]  # in config.json
    gguf_architectures: tuple[str, ...]
    describe: Callable[[Any, Tensors], Decoder]  # takes a `config`
    config: type[Config] = Config
    genai_type: str = "llama"  # how GenAI treats it, if GenAI can run it
    # For the families of the first release. A checkpoint's embeddings stay in fp16, which old releases of GenAI can
    # read, its context is not capped, and tensors that it does not use are ignored.
    keeps_first_layout: bool = False

    checkpoint_names: dict[str, str] = field(default_factory=dict)  # our name for each module that it names otherwise
    arrange_checkpoint: Callable[[Decoder, Tensors], None] = lambda *_: None  # changes the tensors that differ further

    gguf_settings: Callable[[Keys], dict[str, Any]] = lambda _: {}  # those that the common keys do not give
    gguf_names: dict[str, str] = field(default_factory=dict)
    interleaves_rotary: bool = False  # in GGUF, the rows of Q and K take turns between the halves of a head

    # For a GGUF file that lacks them.
    template: str = CHATML
    sampling: Sampling = field(default_factory=Sampling)


def add_one_to_gains(_: Decoder, tensors: Tensors) -> None:
    """Correct a checkpoint whose norms multiply by one plus the stored gain. A delta net's own norm never does."""
    for name, gain in tensors.items():
        if name.startswith("model.") and name.endswith("norm.weight") and "linear_attn" not in name:
            tensors[name] = gain.changed(lambda values: values + 1)
