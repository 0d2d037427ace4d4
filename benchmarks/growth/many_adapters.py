"""Ask a model with 5 stored adapters of 20 MB, or with 50, none of which is chosen."""

import numpy as np

from benchmarks.growth import Figures
from benchmarks.growth._commands import run_command
from engine.base import paths
from engine.models.convert import convert
from engine.models.lora.matrices import Pair, Place
from engine.models.lora.store import AdapterEntry, AdapterStore, LoraAdapter
from engine.models.tiny import write_tiny_checkpoint

_RANK, _WIDTH = 10_240, 128


def measure(scale: int) -> Figures:
    home, store = paths.home(), AdapterStore(paths.adapters())
    write_tiny_checkpoint(home / "checkpoint")
    convert(home / "checkpoint", home / "model", "cpu", "fp32")
    pair = Pair(np.zeros((_WIDTH, _RANK), np.float32), np.zeros((_RANK, _WIDTH), np.float32))
    for name in map(str, range(5 * scale)):
        entry = AdapterEntry(source=name, rank=_RANK, modules=["o_proj"])
        store.save(LoraAdapter(name, entry, {Place(layer, "o_proj"): pair for layer in range(2)}), None)
    seconds, peak_mb = run_command("ask", "Hi", "--model", home / "model", "--device", "cpu", "--max-tokens", 1)
    return {"ask, s": seconds, "ask, MB": peak_mb}
