"""Give the tensors of a checkpoint or a GGUF file the names that the blocks ask for.

Those are a Llama checkpoint's names, and the right-hand sides below for whatever Llama lacks.
"""

import re
from collections.abc import Mapping

from engine.models.convert.tensor import Tensors

GGUF_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "mixer_result_norm",
    "post_ffw_norm": "mlp_result_norm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}": f"self_attn.{part}" for part in ("q_norm", "k_norm", "sinks")},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.router",
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
# A vision tower's modules, each with what SigLIP, Gemma 4, Qwen3.5 and GGUF call it.
_TOWER = {
    "tower.patches": "embeddings.patch_embedding patch_embedder.input_proj patch_embed.proj v.patch_embd",
    "tower.patches.second_frame": "v.patch_embd.weight.1",
    "tower.positions": "embeddings.position_embedding pos_embed v.position_embd",
    "tower.positions.weight": "patch_embedder.position_embedding_table",
    "tower.norm": "post_layernorm merger.norm v.post_ln",
    "tower.std_bias": "std_bias v.std_bias",
    "tower.std_scale": "std_scale v.std_scale",
    "tower.projection_norm": "mm_soft_emb_norm mm.soft_emb_norm",
    "tower.projection_mlp": "merger.linear_fc1 mm.0",
    "tower.projection": "modality_projection.proj embedding_projection merger.linear_fc2 mm.model.fc mm.2 "
    "mm.input_projection",
    "tower.projection.weight": "mm_input_projection_weight",
    "norm1": "layer_norm1 input_layernorm ln1",
    "norm2": "layer_norm2 pre_feedforward_layernorm ln2",
    "mixer_result_norm": "post_attention_layernorm attn_post_norm",
    "mlp_result_norm": "post_feedforward_layernorm ffn_post_norm",
    **{part: f"self_attn.{part}_proj attn_{part}" for part in "qkv"},
    **{f"{part}_norm": f"self_attn.{part}_norm attn_{part}_norm" for part in "qk"},
    "qkv": "attn.qkv attn_qkv",
    "out": "self_attn.out_proj self_attn.o_proj attn.proj attn_out",
    "gate": "mlp.gate_proj ffn_gate",
    "up": "mlp.fc1 mlp.up_proj mlp.linear_fc1 ffn_up",
    "down": "mlp.fc2 mlp.down_proj mlp.linear_fc2 ffn_down",
}
_TOWER_NAMES = {theirs: ours for ours, spellings in _TOWER.items() for theirs in spellings.split()}
_IN_A_LAYER = re.compile(r"(?:model\.layers|encoder\.layers|blocks|blk|v\.blk)\.(\d+)\.(.*)", re.DOTALL)
_TEXT_PREFIX = re.compile(r"^(model\.language_model|model\.text_model|language_model\.model)\.")
_TOWER_PREFIX = re.compile(
    r"^(model\.)?((vision_tower|vision_model|visual|connector|embed_vision|multi_modal_projector)\.)+"
)


def of_decoder(tensors: Tensors, names: Mapping[str, str]) -> Tensors:
    """Return the tensors under our names. `names` has those of the modules that the file names otherwise."""
    return {
        _renamed(_TEXT_PREFIX.sub("model.", name).removeprefix("language_model."), names, "model.layers"): tensor
        for name, tensor in tensors.items()
        if not _TOWER_PREFIX.match(name)
    }


def of_tower(tensors: Tensors) -> Tensors:
    """Return those of the tensors that belong to a vision tower, under our names."""
    return {
        _renamed(_TOWER_PREFIX.sub("", name).replace(".linear.", "."), _TOWER_NAMES, "tower.layers"): tensor
        for name, tensor in tensors.items()
        if _TOWER_PREFIX.match(name) or name.startswith(("v.", "mm."))
    }


def _renamed(name: str, names: Mapping[str, str], layers: str) -> str:
    stem, rest = (f"{layers}.{match[1]}.", match[2]) if (match := _IN_A_LAYER.fullmatch(name)) else ("", name)
    module, dot, last = rest.rpartition(".") if rest.count(".") else (rest, "", "")
    return stem + (names.get(rest) or names.get(module, module) + dot + last)
