"""Write a 4-bit model of a real shape with random weights, in seconds, for measuring speed without a download."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks import files
from engine.base.files import read_json, write_json
from engine.models.convert import convert
from engine.models.convert.quantising import Blocks
from engine.models.convert.tensor import Tensor, Tensors, computed
from engine.models.tiny import write_tiny_checkpoint

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {  # the keys above, and then the number of KV heads
    "360M": (49152, 960, 2560, 32, 15, 5),  # SmolLM2
    "3B": (128256, 3072, 8192, 28, 24, 8),  # Llama 3.2
}
_TINY_TOKENS = 259
_random = np.random.default_rng(0)


def _tensors(shape: tuple[int, ...]) -> Tensors:
    """Stand in for a checkpoint's tensors. Only the embeddings have values, as `_codes` makes up the other weights."""
    vocabulary, hidden, inner, layers, heads, kv_heads = shape
    kv, sizes = hidden // heads * kv_heads, {"lm_head": (vocabulary, hidden)}
    gains = ["model.norm"]
    for stem in (f"model.layers.{layer}" for layer in range(layers)):
        heights = {"q": hidden, "k": kv, "v": kv, "o": hidden}
        sizes |= {f"{stem}.self_attn.{part}_proj": (height, hidden) for part, height in heights.items()}
        sizes |= {f"{stem}.mlp.{part}_proj": (inner, hidden) for part in ("gate", "up")}
        sizes[f"{stem}.mlp.down_proj"] = hidden, inner
        gains += [f"{stem}.input_layernorm", f"{stem}.post_attention_layernorm"]

    def zeros(size: tuple[int, int]) -> Tensor:
        return Tensor("F32", size, lambda rows: np.broadcast_to(np.float32(0), (len(rows), size[1])))

    table = Tensor("F32", (vocabulary, hidden), lambda rows: _random.random((len(rows), hidden), np.float32) * 8 - 4)
    found = {name: zeros(size) for name, size in sizes.items()} | {"model.embed_tokens": table}
    found |= dict.fromkeys(gains, computed((hidden,), lambda: np.ones(hidden)))
    return {f"{name}.weight": tensor for name, tensor in found.items()}


def _codes(rows: Any, bits: int, block: int, dtype: Any) -> tuple[Any, Any]:
    blocks = len(rows), rows.shape[1] // block
    scales = _random.choice(np.array([-0.07, 0.07]) / 2**bits, blocks).astype(dtype)
    return _random.integers(0, 256, (*blocks, block * bits // 8), np.uint8), scales


def onnx_folder(shape: str, provider: str) -> Path:
    """Return a GenAI folder in one of the SHAPES, which the app's own converter writes on first use."""
    if (folder := files() / f"random-{shape}-{provider}").exists():
        return folder
    sizes = SHAPES[shape]
    with (
        tempfile.TemporaryDirectory(dir=files()) as scratch,
        patch("engine.models.convert.sources.checkpoint.read_tensors", lambda _: _tensors(sizes)),
        patch("engine.models.convert.tensor.quantize", lambda *given: Blocks(given[1], *_codes(*given))),
    ):
        words = [f"Ġw{number}" for number in range(sizes[0] - _TINY_TOKENS)]  # so that each token has a text
        write_tiny_checkpoint(source := Path(scratch, "source"), extra_tokens=words, max_position_embeddings=8192)
        settings = dict(zip((*_KEYS, "num_key_value_heads"), sizes, strict=True)) | {"head_dim": sizes[1] // sizes[4]}
        write_json(source / "config.json", read_json(source / "config.json", dict[str, Any]) | settings)
        convert(source, Path(scratch, "model"), provider, "int4")
        return Path(scratch, "model").rename(folder)


def write_gguf(shape: tuple[int, ...], out: Path) -> None:
    """Write the same shape in Q4_0, with an 8-bit output layer as ours has, for llama-bench."""
    import gguf  # from the `peers` extra, which the other measurements do without

    vocabulary, hidden, inner, layers, heads, kv_heads = shape
    writer, kv = gguf.GGUFWriter(out, "llama"), hidden // heads * kv_heads
    writer.add_tokenizer_model("none")
    writer.add_layer_norm_rms_eps(1e-6)
    names = "vocab_size", "embedding_length", "feed_forward_length", "block_count", "head_count", "head_count_kv"
    for name, value in (*zip(names, shape, strict=True), ("context_length", 8192)):
        getattr(writer, f"add_{name}")(value)
    matrices = {"token_embd": (vocabulary, hidden, 8), "output": (vocabulary, hidden, 8)}
    heights = {"attn_q": hidden, "attn_k": kv, "attn_v": kv, "attn_output": hidden, "ffn_gate": inner, "ffn_up": inner}
    gains = ["output_norm"]
    for layer in range(layers):
        matrices |= {f"blk.{layer}.{name}": (rows, hidden, 4) for name, rows in heights.items()}
        matrices[f"blk.{layer}.ffn_down"] = hidden, inner, 4
        gains += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name, (rows, columns, bits) in matrices.items():
        values, scales = _codes(np.broadcast_to(0, (rows, columns)), bits, 32, np.float16)
        blocks = np.concatenate([scales[..., None].view(np.uint8), values], -1).reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[f"Q{bits}_0"])
    for name in gains:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
