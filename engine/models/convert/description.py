"""What a model is made of, in terms that do not depend on its family or its file. The blocks build a graph from it."""

from dataclasses import dataclass
from typing import Literal

from engine.models.convert.rotary import Rotary

Activation = Literal["silu", "gelu"]  # GELU in its approximation by tanh


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rotary: Rotary | None
    window: int | None = None  # how many positions a token sees, with its own
    norms_qk: bool = False  # each head's queries and keys get an RMS norm
    norms_v: bool = False  # and so do its values, without a gain
    uses_k_as_v: bool = False
    gate: Literal["in q_proj", "by head"] | None = None  # a sigmoid gate on the result
    has_sinks: bool = False
    shares_layer: int | None = None  # the earlier layer whose keys and values it reads, having none of its own
    query_growth: tuple[float, int] | None = None  # queries grow by this factor of log(1 + position // this period)
    sees_whole_image: bool = False  # an image's tokens also see those that follow them in that image

    @property
    def is_plain(self) -> bool:
        """Whether one GroupQueryAttention node can both rotate and attend, as GenAI's own graphs have it."""
        extras = (self.norms_v, self.uses_k_as_v, self.gate, self.has_sinks, self.query_growth, self.sees_whole_image)
        rotates_plainly = self.rotary is None or self.rotary.is_plain_for(self.head_size)
        return rotates_plainly and self.shares_layer is None and not any(extras)


@dataclass(frozen=True)
class ShortConvolution:
    """A gated convolution over the last few tokens."""

    taps: int


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """Linear attention by the gated delta rule, after a short convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    tiles_keys: bool = False  # the value heads use the key heads in the order 0, 1, 0, 1, and not 0, 0, 1, 1


@dataclass(frozen=True)
class GatedMlp:
    width: int
    activation: Activation = "silu"


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of gated MLPs, of which a router picks `used` for each token."""

    count: int
    used: int
    width: int
    normalises: bool = True  # the chosen experts' shares add up to 1
    sharpness: float = 1.0  # an expert computes gate * sigmoid(sharpness * gate) * (up + shift)
    shift: float = 0.0
    limit: float | None = None  # at which gate and up are clamped


@dataclass(frozen=True)
class Layer:
    """One layer of a decoder. Its `mixer` is the part that looks at other tokens."""

    mixer: Attention | ShortConvolution | DeltaNet
    mlp: GatedMlp | Experts
    norms_branches: bool = False  # each branch's result gets a norm of its own before it joins the residual
    is_scaled: bool = False  # the residual is multiplied by a learned number after the layer


@dataclass(frozen=True, kw_only=True)
class Decoder:
    vocabulary: int
    width: int
    context_length: int
    epsilon: float
    is_tied: bool  # the output layer uses the embedding table
    layers: list[Layer]
    embedding_scale: float = 1.0
    branch_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    per_layer_width: int = 0  # of a further embedding that each layer gets for each token

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, Experts) for layer in self.layers)

    @property
    def is_ordinary(self) -> bool:
        """Whether GenAI can run it: all layers are alike, with plain attention and a plain residual."""
        attentions = self.attentions
        is_plain = len(attentions) == len(self.layers) and all(attention.is_plain for attention in attentions)
        is_uniform = len({(each.heads, each.kv_heads, each.head_size) for each in attentions}) == 1
        return is_plain and is_uniform and not self.has_experts and not any(each.norms_branches for each in self.layers)


@dataclass(frozen=True, kw_only=True)
class Tower:
    """A vision transformer, with the projection that turns squares of its patches into the decoder's embeddings."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    head_size: int
    epsilon: float
    patch: int  # its side, in pixels
    merged: int  # the side of a square, in patches
    positions: int  # how many position embeddings it has
    is_gemma4: bool  # it has RMS norms and a gated MLP, where the others have SigLIP's layer norms and plain MLP
    rotates: bool  # queries and keys are rotated by the patch's row and column
    averages: bool  # a square's patches are averaged, and not put side by side
