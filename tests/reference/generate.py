"""Write logits.json again. Needs torch, transformers and peft:  python -m tests.reference.generate"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers

from tests.reference import cases


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logits(model):
    with torch.no_grad():
        return [round(value, 5) for value in model(torch.tensor([cases.TOKENS])).logits[0, -1, cases.KEPT].tolist()]


with tempfile.TemporaryDirectory() as scratch:
    root = Path(scratch)
    found = {"made with": f"transformers {transformers.__version__}, peft {peft.__version__}"}
    for name in cases.MODELS:
        found[name] = logits(load(cases.write_model(root / name, name)))
    for name in cases.ADAPTERS:
        found[name] = logits(
            peft.PeftModel.from_pretrained(load(root / "llama"), cases.write_adapter(root / name, name))
        )
rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(values)}" for name, values in found.items())
cases.LOGITS_PATH.write_text(f"{{\n{rows}\n}}\n")
