"""Tiny embedding models, and the vectors that transformers makes with them.

To write encoders.json again, which needs torch and transformers:  python -m tests.reference.encoders
"""

import json
import string
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

KINDS = {"bert": "mean_tokens", "xlm-roberta": "cls_token"}
TEXTS = ["a cat", "the rates rose on a tuesday in may", "[SEP] x"]
WIDTH, CONTEXT = 32, 64
_VECTORS_PATH = Path(__file__).with_suffix(".json")


def expected(kind):
    return np.array(json.loads(_VECTORS_PATH.read_bytes())[kind])


def write_encoder(folder, kind="bert"):
    """Write a checkpoint as sentence-transformers saves it. Each character is a token."""
    (folder / "1_Pooling").mkdir(parents=True)
    marks = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
    vocabulary = {token: index for index, token in enumerate([*marks, *string.ascii_letters, "[", "]"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(marks)
    tokenizer.enable_truncation(8)  # real ones have this too, and it must not cut a text
    tokenizer.save(str(folder / "tokenizer.json"))
    positions = CONTEXT + 2 * (kind != "bert")
    config = {"model_type": kind, "vocab_size": len(vocabulary), "hidden_size": WIDTH, "intermediate_size": 48}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": positions}
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    documents = {
        "config.json": config | {"type_vocab_size": 2, "pad_token_id": 1},
        "modules.json": [{"type": f"sentence_transformers.models.{name}", "path": at} for name, at in modules.items()],
        "1_Pooling/config.json": {"pooling_mode_max_tokens": False, f"pooling_mode_{KINDS[kind]}": True},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    tables = {"word": len(vocabulary), "position": positions, "token_type": 2}
    shapes = {f"embeddings.{name}_embeddings.weight": (height, WIDTH) for name, height in tables.items()}
    layers = {"embeddings.LayerNorm": (WIDTH,)}
    for stem in "encoder.layer.0", "encoder.layer.1":
        squares = "self.query", "self.key", "self.value", "output.dense"
        layers |= {f"{stem}.attention.{name}": (WIDTH, WIDTH) for name in squares}
        layers |= {f"{stem}.intermediate.dense": (48, WIDTH), f"{stem}.output.dense": (WIDTH, 48)}
        layers |= {f"{stem}.{name}.LayerNorm": (WIDTH,) for name in ("attention.output", "output")}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = np.random.RandomState(0)
    weights = {name: random.normal("Norm.weight" in name, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _by_transformers(folder, kind):
    import torch
    import transformers

    model, tokenizer = (
        transformers.AutoModel.from_pretrained(folder),
        Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    for text in TEXTS:
        states = model(torch.tensor([tokenizer.encode(text).ids])).last_hidden_state[0]
        vector = states.mean(0) if KINDS[kind] == "mean_tokens" else states[0]
        yield [round(value, 5) for value in (vector / vector.norm()).tolist()]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {kind: list(_by_transformers(write_encoder(Path(scratch, kind), kind), kind)) for kind in KINDS}
    _VECTORS_PATH.write_text(json.dumps(found) + "\n")
