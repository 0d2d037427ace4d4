"""Estimate the memory that a model needs at a context length. docs/performance.md compares it with real peaks."""

import msgspec

from engine.base.units import format_bytes
from engine.models.folder import GenaiFolder
from engine.providers.table import provider_named
from engine.shared_types import LONGEST_COMPILED_CHUNK

_RUNTIME_BYTES = 75 * 2**20  # Python, the runtime and the session
_REPACKING_SHARE = 0.08  # the share of the weights' size that is left over from laying them out for the device


class Shape(msgspec.Struct, frozen=True):
    """The dimensions of a model that decide the size of its KV cache and of its working memory."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    cache_width: int | None = None  # the values in the KV caches for each token, if the layers are not all alike
    is_direct_only: bool = False  # it then reads every prompt in chunks, and computes one row of logits


class Estimate(msgspec.Struct, frozen=True):
    """The memory that a loaded model is expected to need: for its weights, its KV cache and its computation."""

    weights_bytes: int
    cache_bytes: int
    working_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.working_bytes

    def __str__(self) -> str:
        parts = map(format_bytes, (self.total_bytes, self.weights_bytes, self.cache_bytes, self.working_bytes))
        return "{} (weights {}, KV cache {}, working memory {})".format(*parts)


def estimate(weights_bytes: int, shape: Shape, context: int, provider: str, value_bytes: int | None = None) -> Estimate:
    """Estimate a model's peak memory. `value_bytes` is the size of one activation, by default the provider's."""
    value_bytes = value_bytes or provider_named(provider).value_bytes
    cache_bytes = (shape.cache_width or 2 * shape.layers * shape.kv_heads * shape.head_size) * context * value_bytes
    # Where a prompt is read in one go and not in chunks, we assume that it fills a quarter of the context.
    unchunked = LONGEST_COMPILED_CHUNK if shape.is_direct_only else context // 4
    tokens = min(context, provider_named(provider).prefill_chunk_tokens or unchunked)
    logits_and_scores = tokens * (shape.vocabulary * (not shape.is_direct_only) + shape.heads * context) * value_bytes
    return Estimate(
        weights_bytes, cache_bytes, _RUNTIME_BYTES + int(weights_bytes * _REPACKING_SHARE) + logits_and_scores
    )


def shape_of(folder: GenaiFolder) -> Shape:
    model, decoder = folder.config.model, folder.config.model.decoder
    return Shape(
        decoder.num_hidden_layers, decoder.num_attention_heads, decoder.kv_heads, decoder.head_size, model.vocab_size
    )
