"""Write GGUF files with llama.cpp's own library, so that our reader is tested against another's writer."""

import hashlib
import json

import gguf
import numpy as np
from safetensors.numpy import load_file

from engine.models.tiny import CHAT_TEMPLATE, CONTROL_TOKENS, END_TOKEN

Type = gguf.GGMLQuantizationType
_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
# Where a block of each type has its fp16 scales. Any other bytes are valid.
_SCALES_AT = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q2_K": [80, 82], "Q3_K": [108],
    "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": [],
}  # fmt: skip
QUANTISED_TYPES = list(_SCALES_AT)


def random_blocks(kind, rows, columns, seed=0):
    """Return the bytes of a matrix whose weights spread about 0.05 around 0. The library cannot write every type."""
    random, (size, length) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    blocks = random.integers(0, 256, (rows * columns // size, length), np.uint8)

    def values(*scales):
        for at, scale in zip(_SCALES_AT[kind], scales, strict=False):
            blocks[:, at : at + 2] = np.float16([scale]).view(np.uint8)
        return gguf.dequantize(blocks, Type[kind])

    if kind == "MXFP4":
        blocks[:, 0] = random.integers(120, 122, len(blocks))
    else:
        offset = -values(1, 0).mean() / values(0, 1).mean() if len(_SCALES_AT[kind]) == 2 else 0
        scale = 0.05 / values(1, offset).std()
        values(scale, scale * offset)
    return blocks.reshape(rows, -1)


def write_gguf(path, checkpoint, kinds=("F16",), *, is_dequantised=False, split=0, architecture="llama", **keys):
    """Write a tiny Llama checkpoint as a GGUF file, or in parts of `split` tensors. `keys` have __ for each dot.

    The matrices take the `kinds` in turn. Those of a kind that the library cannot quantise get random weights.
    """
    config, matrices = json.loads((checkpoint / "config.json").read_bytes()), 0
    vocabulary = json.loads((checkpoint / "tokenizer.json").read_bytes())["model"]["vocab"]
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    metadata = {
        f"{architecture}.block_count": 2,
        f"{architecture}.context_length": config["max_position_embeddings"],
        f"{architecture}.embedding_length": config["hidden_size"],
        f"{architecture}.feed_forward_length": config["intermediate_size"],
        f"{architecture}.attention.head_count": config["num_attention_heads"],
        f"{architecture}.attention.head_count_kv": config["num_key_value_heads"],
        f"{architecture}.attention.key_length": config["head_dim"],
        f"{architecture}.attention.layer_norm_rms_epsilon": 1e-6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": list(vocabulary),
        "tokenizer.ggml.token_type": [3 if token in CONTROL_TOKENS else 1 for token in vocabulary],
        "tokenizer.ggml.eos_token_id": END_TOKEN,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    } | {key.replace("__", "."): value for key, value in keys.items()}
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in sorted(load_file(checkpoint / "model.safetensors").items()):
        name, values = _NAMES.get_name(name, [".weight"]), values.astype(np.float32)
        if "attn_q" in name or "attn_k" in name:  # llama.cpp turns neighbours, and transformers the halves of a head
            values = (
                values.reshape(-1, 2, config["head_dim"] // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        kind = kinds[(matrices := matrices + 1) % len(kinds)] if values.ndim == 2 else "F32"
        try:
            stored = gguf.quantize(values, Type[kind])
        except NotImplementedError:
            stored = random_blocks(kind, *values.shape, matrices)
        if is_dequantised:
            stored, kind = gguf.dequantize(stored, Type[kind]), "F32"
        writer.add_tensor(name, stored, raw_dtype=Type[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def put_into_ollama(store, name, tag, **layers):
    """Store each layer's bytes as Ollama does, and return the blob of the layer `model`."""
    digests = {kind: hashlib.sha256(data).hexdigest() for kind, data in layers.items()}
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, data in layers.items():
        (store / "blobs" / f"sha256-{digests[kind]}").write_bytes(data)
    listed = [{"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{v}"} for k, v in digests.items()]
    (folder := store / "manifests" / "registry.ollama.ai" / "library" / name).mkdir(parents=True, exist_ok=True)
    (folder / tag).write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return store / "blobs" / f"sha256-{digests['model']}"
