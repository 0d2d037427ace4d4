"""Names that commands need before any heavy import."""

from typing import Literal

Precision = Literal["fp32", "int8", "int4"]

# A small model loses much at 4 bits: SmolLM2-135M then agrees with fp32 on about three tokens in four.
DEFAULT_PRECISION: Precision = "int8"
STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
