"""Tiny models for the tests, all made by our own converter."""

import itertools
import json
import os

import numpy as np
import onnx
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

from engine.models.tiny import END_TOKEN, write_tiny_checkpoint
from engine.providers.cpu import WITHOUT_FP16_FUSION
from engine.worker import protocol
from engine.worker.backends.genai_loading import open_model
from tests.reference import cases

# A chat template with tools, and with a switch for thinking that is off unless it is asked for.
ABLE_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Write <tool_call>.{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}{{ (m.tool_calls or []) | tojson }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)


def _byte_alphabet():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {byte: chr(byte) for byte in printable} | {byte: chr(256 + i) for i, byte in enumerate(others)}
    assert set(alphabet.values()) == set(pre_tokenizers.ByteLevel.alphabet())
    return alphabet


def write_scripted_checkpoint(folder, reply, after=None, **changes):
    """A real model that gives `reply` to every prompt, in tokens of a few bytes that cut through characters.

    `after` has other replies, each under the character with which its prompt ends.
    """
    alphabet, token_bytes, scripts = _byte_alphabet(), [], {}
    for start, text in {"\n": reply, **(after or {})}.items():
        first, data = len(token_bytes), text.encode()
        while data:
            size = next(size for size in range(3, len(data) + 4) if data[:size] not in token_bytes)
            size += len(data) == size + 1  # a lone byte is a token already
            token_bytes.append(data[:size])
            data = data[size:]
        scripts[alphabet[ord(start)]] = slice(first, len(token_bytes))
    spelled = ["".join(alphabet[byte] for byte in token) for token in token_bytes]
    assert len(token_bytes) < 126
    write_tiny_checkpoint(folder, extra_tokens=spelled, **changes)
    tokenizer, steps = Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for start, part in scripts.items():
        steps += itertools.pairwise([*map(tokenizer.token_to_id, (start, *spelled[part])), END_TOKEN])
    # With the layers silenced, the next token depends on the current one alone.
    weights = load_file(folder / "model.safetensors")
    for name, array in weights.items():
        weights[name] = np.full_like(array, "norm" in name)
    for dimension, (token, following) in enumerate(steps):
        weights["model.embed_tokens.weight"][token, dimension] = 1
        weights["lm_head.weight"][following, dimension] = 4
    save_file(weights, folder / "model.safetensors")
    return folder


def set_template(folder, template):
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    return folder


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document), encoding="utf-8")


def cpu_generator(folder, tokens, mount=None):
    """The runtime in the test's own process, after reading `tokens`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as og

    overlay = {"model": {"decoder": {"session_options": WITHOUT_FP16_FUSION}}}
    graph = mount and mount.graph and str(mount.graph)
    model = open_model(og, protocol.Load(str(folder), overlay=overlay, graph=graph))
    params = og.GeneratorParams(model)
    params.set_search_options(max_length=len(tokens) + 16)
    generator = og.Generator(model, params)
    if mount and mount.file:
        adapters = og.Adapters(model)
        adapters.load(str(mount.file), "adapter")
        generator.set_active_adapter(adapters, "adapter")
    generator.append_tokens(tokens)
    return generator


def last_logits(folder, mount=None):
    return cpu_generator(folder, cases.TOKENS, mount).get_output("logits")[0, -1, cases.KEPT].astype(np.float32)


def smallest_margin(folder, tokens, steps, mount=None):
    generator, margins = cpu_generator(folder, tokens, mount), []
    for _ in range(steps):
        generator.generate_next_token()
        second, first = np.sort(generator.get_output("logits")[0, -1])[-2:]
        margins.append(first - second)
    return min(margins)


def add_five_dimensional_matmul(folder):
    """Pass the logits through a MatMul that changes nothing, but has five dimensions."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    graph, kind = model.graph, model.graph.output[0].type.tensor_type
    size, dtype = kind.shape.dim[-1].dim_value, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    graph.node[-1].output[0] = "flat"
    constants = {"5d": np.array([1, 1, 1, -1, size]), "3d": np.array([1, -1, size]), "eye": np.eye(size, dtype=dtype)}
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    graph.initializer[-1].dims[:] = [1, 1, 1, size, size]
    graph.node.extend(
        [
            onnx.helper.make_node("Reshape", ["flat", "5d"], ["deep"]),
            onnx.helper.make_node("MatMul", ["deep", "eye"], ["same"], "/extra/MatMul"),
            onnx.helper.make_node("Reshape", ["same", "3d"], ["logits"]),
        ]
    )
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def edit_graph(folder, change):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    change(model)
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def make_too_new(folder):
    """A fault that the check leaves to the runtime."""
    edit_graph(folder, lambda model: setattr(model, "ir_version", 99))


def spoil_logits(folder):
    def change(model):
        model.graph.node[-1].output[0] = "sound"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32("nan"), "nan"))
        model.graph.node.append(onnx.helper.make_node("Add", ["sound", "nan"], ["logits"]))

    edit_graph(folder, change)
    return folder
