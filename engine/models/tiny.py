"""Write a two-layer checkpoint with random weights, for the self-test and the tests.

The model writes gibberish, but the same gibberish on every device.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.base.files import write_json
from engine.models.convert.families.family import CHATML

CONTROL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
END_TOKEN = 2
_PRINTABLE_TOKENS = 94  # "!" to "~" sort first in the byte-level alphabet
CHAT_TEMPLATE = CHATML


def write_tiny_checkpoint(
    folder: Path, *, seed: int = 0, spread: float = 0.1, extra_tokens: Sequence[str] = (), **changes: Any
) -> None:
    """Write the checkpoint and its tokenizer into `folder`, which must not exist yet.

    `spread` is the standard deviation of the weights. `extra_tokens` are added to the vocabulary, and must be spelled
    in the byte-level alphabet. `changes` override the keys of config.json.
    """
    folder.mkdir(parents=True)
    vocabulary = [*CONTROL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *extra_tokens]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(CONTROL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": CONTROL_TOKENS[END_TOKEN], "chat_template": CHAT_TEMPLATE}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer", **tokenizer_config})
    config = {
        "model_type": "llama",
        "vocab_size": len(vocabulary),
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "eos_token_id": END_TOKEN,
        **changes,
    }
    write_json(folder / "config.json", config)
    save_file(_weights(config, np.random.default_rng(seed), spread), folder / "model.safetensors")


def _weights(config: dict[str, Any], random: np.random.Generator, spread: float) -> dict[str, Any]:
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv, vocabulary = head * config["num_attention_heads"], head * config["num_key_value_heads"], config["vocab_size"]
    matrices = {"model.embed_tokens.weight": (vocabulary, hidden)}
    if not config.get("tie_word_embeddings"):
        matrices["lm_head.weight"] = (vocabulary, hidden)
    gains = {"model.norm.weight": hidden}
    biases = {}
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for part, width in ("q", q), ("k", kv), ("v", kv):
            matrices[f"{layer}.self_attn.{part}_proj.weight"] = (width, hidden)
            if config["model_type"] == "qwen2":
                biases[f"{layer}.self_attn.{part}_proj.bias"] = (width,)
        matrices[f"{layer}.self_attn.o_proj.weight"] = (hidden, q)
        matrices |= {f"{layer}.mlp.{part}_proj.weight": (inner, hidden) for part in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj.weight"] = (hidden, inner)
        gains |= {f"{layer}.{part}_layernorm.weight": hidden for part in ("input", "post_attention")}
        if config["model_type"] == "qwen3":
            gains |= {f"{layer}.self_attn.{part}_norm.weight": head for part in "qk"}
    # A spread of 0.1 keeps the logits apart, so that fp16 rounding seldom changes the likeliest token.
    weights = {name: random.normal(0, spread, shape) for name, shape in {**matrices, **biases}.items()}
    weights |= {name: random.normal(1, 0.1, size) for name, size in gains.items()}
    if "lm_head.weight" in weights:
        # It writes only printable ASCII, so its text shows every token, and it never ends a reply early.
        weights["lm_head.weight"][: len(CONTROL_TOKENS)] = 0
        weights["lm_head.weight"][len(CONTROL_TOKENS) + _PRINTABLE_TOKENS :] = 0
    return {name: array.astype(np.float32) for name, array in weights.items()}
