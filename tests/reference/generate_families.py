"""Write families.tar.xz again:  python -m tests.reference.generate_families LLAMA_CPP_SOURCE_FOLDER

It needs torch, transformers, pillow and sentencepiece. Matrices have only two values, so that the archive stays small,
and so that every quantisation of them is exact.
"""

import io
import json
import re
import runpy
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.reference import families

LLAMA_CPP = Path(sys.argv[1])
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKS = [
    "<image>", "<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>", "<|image|>",
    "<|image>", "<image|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>",
]  # fmt: skip
VOCABULARY = [*CONTROLS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "!!", *MARKS]
IMAGE_TOKEN = VOCABULARY.index("<image>")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SMALL = {
    "vocab_size": len(VOCABULARY), "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256,
    "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
}  # fmt: skip
PROCESSORS = {
    "idefics3": ("Idefics3ImageProcessorPil", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    "gemma3": ("Gemma3ImageProcessorPil", {"size": {"height": 32, "width": 32}, "image_seq_length": 16}),
    "gemma4": ("Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}),
    "qwen3_5": (
        "Qwen2VLImageProcessorPil",
        {
            "patch_size": 4,
            "size": {"shortest_edge": 256, "longest_edge": 65536},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
    ),
}


def text_settings(kind, settings):
    extra = {"vocab_size_per_layer_input": len(VOCABULARY)} if kind == "gemma4_text" else {}
    return json.loads(json.dumps(SMALL | extra | settings))


def randomised(model):
    for name, tensor in model.state_dict().items():
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if name.endswith(("_min", "_max")):
            values = np.full(tensor.shape, 2.0 if name.endswith("_max") else -2.0)
        elif tensor.ndim < 2 or name.endswith("bias"):  # a gain is near what it starts as, which is 0 or 1
            is_gain = "norm" in name or name.endswith(("scalar", "scale"))
            usual = float(tensor.abs().max() != 0 or name.endswith("scale")) if is_gain else 0
            values = usual + random.integers(-8, 9, tensor.shape) / 32
        else:
            values = random.choice([-8, 7], tensor.shape) / (16 if "conv" in name and "proj" not in name else 64)
        tensor.copy_(torch.tensor(values))
    return model.eval()


def save(model, folder):
    model.to(torch.bfloat16).save_pretrained(folder)
    weights = load_file(path := folder / "model.safetensors")  # Gemma 3's get the names that its published ones have
    published = {re.sub(r"^vision_tower\.", r"\g<0>vision_model.", name): each for name, each in weights.items()}
    save_file({name: each.clone() for name, each in published.items()}, path, {"format": "pt"})
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCABULARY)}, [("!", "!")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROLS, *MARKS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": CONTROLS[2], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def to_gguf(folder, name, *flags):
    """Run llama.cpp's converter. It knows only published tokenizers, so it is told what ours is."""
    sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]
    import conversion
    from conversion.base import TextModel, get_model_architecture

    if not flags:
        config = json.loads((folder / "config.json").read_bytes())
        if config["model_type"] == "gemma4_unified_text":  # it knows this decoder only as part of a larger model
            (folder / "config.json").write_text(json.dumps(config := config | {"architectures": ["Gemma4ForCausalLM"]}))
        if config["model_type"] == "granitemoehybrid":  # transformers renames the kinds of layer that are published
            (folder / "config.json").write_text(json.dumps(config := config | {"layer_types": ["attention"] * 2}))
        kind = conversion.get_model_class(get_model_architecture(config, conversion.ModelType.TEXT))
        kind.set_vocab, TextModel.get_vocab_base_pre = TextModel._set_vocab_gpt2, lambda *_: "gpt-2"
        flags = ["--no-mtp"] if config["model_type"].startswith("qwen3_5") else []  # ours predicts no further tokens
    (folder / "gguf").mkdir(exist_ok=True)
    sys.argv = ["", str(folder), "--outtype", "f16", "--outfile", str(folder / "gguf" / name), *flags]
    runpy.run_path(str(LLAMA_CPP / "convert_hf_to_gguf.py"), run_name="__main__")


def expect(folder, kind, tokens, **inputs):
    model = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    logits = model(input_ids=torch.tensor([tokens]), **inputs).logits[0]
    kept = logits[families.PROMPT_TOKENS - len(families.TOKENS) - 1 :, : families.KEPT]
    np.savez(folder / "expected.npz", tokens=np.int16(tokens), logits=kept.numpy())


def write_text_model(folder, kind, settings):
    config = transformers.AutoConfig.for_model(kind, **text_settings(kind, settings))
    save(randomised(transformers.AutoModelForCausalLM.from_config(config)), folder)
    expect(folder, transformers.AutoModelForCausalLM, families.TOKENS)


def write_seeing_model(folder, kind, text_kind, text, tower, own):
    image_token = {"image_token_index" if kind == "gemma3" else "image_token_id": IMAGE_TOKEN}
    text = text_settings(text_kind, text) | {"model_type": text_kind}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(tower), **own, **image_token)
    save(randomised(transformers.AutoModelForImageTextToText.from_config(config)), folder)
    processor = getattr(transformers, PROCESSORS[kind][0])(**PROCESSORS[kind][1])
    processor.save_pretrained(folder)
    inputs = dict(processor([Image.open(io.BytesIO(families.picture()))], return_tensors="pt"))
    inputs.pop("num_crops", None)
    counts = {
        "idefics3": lambda: [4] * inputs["pixel_values"].shape[1],
        "gemma3": lambda: [16],
        "gemma4": lambda: list(inputs.pop("num_soft_tokens_per_image")),
        "qwen3_5": lambda: [inputs["image_grid_thw"].prod() // 4],
    }[kind]()
    tiles = [token for count in counts for token in (families.TOKENS[0], *[IMAGE_TOKEN] * int(count))]
    tokens = [*families.TOKENS[: families.IMAGE_AT], *tiles, *families.TOKENS[families.IMAGE_AT :]]
    if kind != "idefics3":
        inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = (
            torch.tensor([tokens]) == IMAGE_TOKEN
        ).long()
    expect(folder, transformers.AutoModelForImageTextToText, tokens, **inputs)


def without_owner_or_time(member):
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", mode=0o755, deep=False)


with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
    for name in families.NAMES:
        if name in families.TEXT:
            write_text_model(folder := Path(scratch, name), *families.TEXT[name])
        else:
            write_seeing_model(folder := Path(scratch, name), *families.SEEING[name])
            to_gguf(folder, f"mmproj-{name}.gguf", "--mmproj")
        to_gguf(folder, f"{name}.gguf")
    with tarfile.open(families.ARCHIVE, "w:xz", preset=9) as archive:
        for name in families.NAMES:
            archive.add(Path(scratch, name), name, filter=without_owner_or_time)
