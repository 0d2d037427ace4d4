"""Run llama.cpp for comparison with the app, on the same checkpoint as a GGUF file that llama.cpp quantises itself."""

import ctypes
import logging
import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

from engine.base.files import read_json
from engine.models.convert.sources.checkpoint import open_checkpoint

logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)

KINDS = {"int4": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, "int8": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0}
_MATRICES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GAINS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


def write_gguf(source: Path, out: Path, precision: str) -> None:
    """Convert a plain Llama checkpoint to a quantised GGUF file. It has no vocabulary, as it is fed token ids."""
    exact, partial = out.with_suffix(".fp32"), out.with_suffix(".partial")
    _write_exact(source, exact)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = KINDS[precision]
    failed = llama_cpp.llama_model_quantize(bytes(exact), bytes(partial), ctypes.byref(options))
    exact.unlink()
    if failed:
        raise RuntimeError(f"llama.cpp could not quantise {source}.")
    partial.rename(out)


def _write_exact(source: Path, out: Path) -> None:
    """Write the checkpoint as an unquantised GGUF file."""
    checkpoint, config = open_checkpoint(source), read_json(source / "config.json", dict[str, Any])
    decoder, tensors, attention = checkpoint.decoder, checkpoint.tensors, checkpoint.decoder.attentions[0]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(decoder.vocabulary)
    writer.add_context_length(decoder.context_length)
    writer.add_embedding_length(decoder.width)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(len(decoder.layers))
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_layer_norm_rms_eps(decoder.epsilon)
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])

    def add_matrix(ours: str, theirs: str) -> None:
        matrix = tensors[f"{ours}.weight"].values()
        # RoPE pairs neighbouring dimensions in llama.cpp, but the two halves of a head in transformers.
        if theirs.endswith(("attn_q", "attn_k")):
            matrix = matrix.reshape(-1, 2, attention.head_size // 2, decoder.width).swapaxes(1, 2).reshape(matrix.shape)
        writer.add_tensor(f"{theirs}.weight", matrix)

    def add_gain(ours: str, theirs: str) -> None:
        writer.add_tensor(f"{theirs}.weight", tensors[f"{ours}.weight"].values())

    add_matrix("model.embed_tokens", "token_embd")
    add_gain("model.norm", "output_norm")
    if not config.get("tie_word_embeddings"):
        add_matrix("lm_head", "output")
    for layer in range(len(decoder.layers)):
        for names, add in (_MATRICES, add_matrix), (_GAINS, add_gain):
            for ours, theirs in names.items():
                add(f"model.layers.{layer}.{ours}", f"blk.{layer}.{theirs}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """A model in llama.cpp, whose `speeds` and `predictions` mean the same as those of benchmarks.bare.Bare.

    It uses the C API, so that llama-cpp-python's own sampling and copying are not counted against llama.cpp.
    """

    def __init__(self, file: Path, threads: int, context: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(bytes(file), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def speeds(self, prompt: list[int], steps: int) -> tuple[float, float]:
        self._forget()
        started_s = time.perf_counter()
        token = self._next(prompt)
        first_s = time.perf_counter()
        for _ in range(steps - 1):
            token = self._next([token])
        return len(prompt) / (first_s - started_s), (steps - 1) / (time.perf_counter() - first_s)

    def predictions(self, prompt: list[int], reply: list[int]) -> list[int]:
        self._forget()
        tokens = prompt + reply[:-1]
        batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.logits[at] = token, at, True
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        self._decode(batch)
        llama_cpp.llama_batch_free(batch)
        return [self._likeliest(at) for at in range(len(prompt) - 1, len(tokens))]

    def _forget(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def _next(self, tokens: list[int]) -> int:
        array: Any = (llama_cpp.llama_token * len(tokens))(*tokens)
        self._decode(llama_cpp.llama_batch_get_one(array, len(tokens)))
        return self._likeliest(-1)

    def _decode(self, batch: Any) -> None:
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode.")

    def _likeliest(self, position: int) -> int:
        logits = llama_cpp.llama_get_logits_ith(self._context, position)
        return int(np.ctypeslib.as_array(logits, (self._vocabulary,)).argmax())
