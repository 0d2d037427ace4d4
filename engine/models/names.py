"""The rules for naming models and adapters, and the constants that are needed before any slow import."""

import re
from pathlib import Path
from typing import Literal

from engine.base.errors import UsageError

Precision = Literal["fp32", "int8", "int4"]

# A small model loses much at 4 bits: SmolLM2-135M then agrees with fp32 on about three tokens in four.
DEFAULT_PRECISION: Precision = "int8"
DEFAULT_CONTEXT = 4096  # the runtime's own default is the model's whole context, allocated up front
MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
LFS_POINTER = b"version https://git-lfs"  # begins the stub that a clone without Git LFS has in place of a large file
STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
POOLING_NAME = "pooling_config.json"  # under which a download keeps the config.json of a model's pooling module
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
CHECKPOINT_FILES = (  # what a conversion reads besides the weights
    *TOKENIZER_FILES, "config.json", "generation_config.json", "chat_template.json", "preprocessor_config.json",
    "processor_config.json", "modules.json", POOLING_NAME,
)  # fmt: skip
# The converter's marks in a folder and in its graph.
DIRECT_ONLY_TYPE = "dmlchat_direct"  # the model's type, if only our own decode loop can run it
# An input that has the means of its blocks appended is named after the plain input, then this, then the plain width.
WITH_MEANS = "/with_means/"
SEES_WHOLE_IMAGE = "sees a whole image"  # the doc_string of an attention in which an image's tokens all see each other
ROTARY_TABLES = ("cos_cache", "sin_cache")  # begin the names of the rotary tables
SHORT_TABLE = ".short"  # ends the name of a rotary table that replaces another if the context is no longer than trained
TABLE_PADDING = 512  # the rows that a rotary table needs beyond the context, for the padding of a chunk
CARRIED_IN, CARRIED_OUT = "state_in.", "state_out."  # begin the names of a recurrent state
TOWER_NAME = "vision.onnx"
HOST_TABLE = "host_table"  # begins the names of the weights that the worker looks up by itself

_NAME = re.compile(r"(?!(?i:con|prn|aux|nul|com\d|lpt\d)(\.|$))\w([\w.+ ()-]{0,98}[\w)])?")  # legal on Windows too
_IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+(/.*)?$")


def require_name(name: str) -> str:
    """Return a name that the user chose, or raise a UsageError if it cannot be a folder's name on every system."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"'{name}' cannot be a name. Use up to 100 letters, digits, spaces and . + - ( ).")
    return name


def legal_name(text: str) -> str:
    """Turn any text into a name that `require_name` accepts."""
    name = re.sub(r"[^\w.+ ()-]+", "-", text)[:80].strip(".+ (-")
    return name if _NAME.fullmatch(name) else f"model-{name}".rstrip("-")


def natural_name(folder: Path) -> str:
    """Return the default name for the model in a folder, which is usually the folder's own name.

    Other programs' caches end their paths in a commit or a version, so there the name comes from further up.
    """
    if match := _IN_HUB_CACHE.search(folder.as_posix()):
        return f"{match[2]}-{folder.name}" if match[3] else match[2]
    return folder.parent.name if re.fullmatch(r"v\d+", folder.name) else folder.name


def cached_repository(folder: Path) -> str | None:
    """Return OWNER/NAME if the folder is in Hugging Face's cache, and otherwise None."""
    match = _IN_HUB_CACHE.search(folder.as_posix())
    return f"{match[1]}/{match[2]}" if match else None
