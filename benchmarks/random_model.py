"""Write a 4-bit model of a real shape with random weights, in seconds, for measuring speed without a download."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from engine.base.files import read_json, write_json
from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SHAPES = {  # the keys above, and then the number of KV heads
    "360M": (49152, 960, 2560, 32, 15, 5),  # SmolLM2
    "3B": (128256, 3072, 8192, 28, 24, 8),  # Llama 3.2
}
_random = np.random.default_rng(0)


class _RandomCheckpoint:
    """Stands in for a checkpoint. Only its embeddings have values, as `_codes` makes up the other weights."""

    def __init__(self, _: Path) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __contains__(self, name: str) -> bool:
        return False

    def require(self, name: str, *shape: int) -> None:
        self._shapes[name] = shape

    def vector(self, name: str, size: int) -> Any:
        return np.ones(size, np.float32)

    def rows(self, name: str) -> list[Any]:
        shape = self._shapes[name]
        return [_random.random(shape, np.float32) * 8 - 4 if "embed" in name else np.broadcast_to(np.float32(0), shape)]


def _codes(rows: Any, bits: int, block: int, dtype: Any) -> tuple[Any, Any]:
    blocks = len(rows), rows.shape[1] // block
    scales = _random.choice(np.array([-0.07, 0.07]) / 2**bits, blocks).astype(dtype)
    return _random.integers(0, 256, (*blocks, block * bits // 8), np.uint8), scales


def write_onnx(shape: tuple[int, ...], provider: str, out: Path) -> None:
    """Write a GenAI folder through the app's own converter."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        patch("engine.models.convert.Checkpoint", _RandomCheckpoint),
        patch("engine.models.convert.decoder.quantize", _codes),
    ):
        write_tiny_checkpoint(source := Path(scratch, "source"), max_position_embeddings=8192)
        sizes = dict(zip((*_KEYS, "num_key_value_heads"), shape, strict=True)) | {"head_dim": shape[1] // shape[4]}
        write_json(source / "config.json", read_json(source / "config.json", dict[str, Any]) | sizes)
        convert(source, out, provider, "int4")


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
