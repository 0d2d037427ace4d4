"""The generated models, adapters and graphs that the full check runs, and the CPU's replies to compare with."""

import math
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

from engine.base.files import write_json
from engine.case import Case, Message, Outcome
from engine.diagnostics.self_test import self_test_case
from engine.models.library import Library
from engine.models.lora.peft import CONFIG_NAME, WEIGHTS_NAME
from engine.models.tiny import write_tiny_checkpoint
from engine.providers.devices import CPU

LARGER = "larger"
_LARGER_SHAPE = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6, "head_dim": 64}
_ALTERNATIVES = 5
PREAMBLE = Message("system", "Each character is one token.")
LONG_PREAMBLE = Message("system", "DirectML keeps its cache in chunks of up to 256 tokens. " * 4)
_WIDTH, _RANK = 128, 4  # the self-test model's width, and the adapters' rank


def question(*earlier: Message, adapter: Path | None = None) -> Case:
    """Return a Case for the self-test model that reports log-probabilities, so that two runs compare closely."""
    case = self_test_case(CPU)
    options = replace(case.options, context=512, logprobs=_ALTERNATIVES)
    messages = [*(earlier or [PREAMBLE]), *case.messages]
    return replace(case, options=options, messages=messages, adapter=str(adapter) if adapter else None)


def departure(seen: Outcome, expected: Outcome) -> float:
    """Return the largest difference in log-probability between two replies, as far as they wrote the same tokens.

    A near tie may go either way on a sound device, and what follows it cannot be compared.
    """
    differences = []
    for ours, theirs in zip(seen.logprobs, expected.logprobs, strict=False):
        known = {each.id: each.logprob for each in ours.top}
        differences += [abs(known[each.id] - each.logprob) for each in theirs.top if each.id in known]
        if theirs.id not in known:
            return math.inf
        if ours.id != theirs.id:
            break
    return max(differences) if differences and np.isfinite(differences).all() else math.inf


def write_adapter(folder: Path, seed: int) -> Path:
    """Write a PEFT adapter with random weights for the self-test model."""
    random, tensors = np.random.default_rng(seed), {}
    for stem in (f"base_model.model.model.layers.{n}.self_attn.{part}_proj" for n in range(2) for part in "qo"):
        tensors[f"{stem}.lora_A.weight"] = random.normal(0, 0.1, (_RANK, _WIDTH)).astype(np.float32)
        tensors[f"{stem}.lora_B.weight"] = random.normal(0, 0.1, (_WIDTH, _RANK)).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS_NAME)
    write_json(folder / CONFIG_NAME, {"peft_type": "LORA", "r": _RANK, "lora_alpha": 4 * _RANK})
    return folder


def add_larger_model(library: Library, scratch: Path) -> None:
    """Add a model of 38 million weights, whose speed is not all overhead."""
    shape = _LARGER_SHAPE | {"num_attention_heads": 12, "num_key_value_heads": 4, "max_position_embeddings": 1024}
    write_tiny_checkpoint(scratch / LARGER, seed=0, spread=0.02, extra_tokens=["zz"], **shape)
    library.add(scratch / LARGER, LARGER, "fp32", CPU, lambda _: None)


def write_sound_graph(path: Path) -> Path:
    """Write an fp16 graph of the operators in which a driver rounds most."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["a"]),
        helper.make_node("Softmax", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "w"], ["c"]),
        helper.make_node("LayerNormalization", ["c", "gain"], ["y"]),
    ]
    weights = {"w": np.random.default_rng(0).normal(0, 0.3, (64, 64)), "gain": np.ones(64)}
    return _write_graph(path, nodes, [1, 8, 64], weights)


def write_refused_graph(path: Path) -> Path:
    """Write a five-dimensional MatMul, which DirectML refuses before anything reaches the GPU."""
    return _write_graph(
        path, [helper.make_node("MatMul", ["x", "w"], ["y"])], [2, 3, 2, 4, 4], {"w": np.ones((3, 1, 4, 4))}
    )


def _write_graph(path: Path, nodes: list[onnx.NodeProto], shape: list[int], weights: dict[str, np.ndarray]) -> Path:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape) for name in "xy")
    constants = [numpy_helper.from_array(array.astype(np.float16), name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, path.stem, [x], [y], constants)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path
