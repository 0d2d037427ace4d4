import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from engine.models.convert import convert
from engine.models.folder import file_hashes, open_folder
from engine.models.graph_facts import read_graph_facts
from engine.models.library import Library
from engine.models.lora.mounting import Mounter
from engine.models.lora.store import AdapterStore
from engine.models.tiny import write_tiny_checkpoint
from tests.reference import cases
from tests.support.models import cpu_generator, edit_graph, last_logits


@pytest.mark.parametrize("name", cases.MODELS)
@pytest.mark.parametrize(("provider", "tolerance"), [("cpu", 1e-3), ("dml", 0.03), ("webgpu", 0.03)])
def test_each_family_gives_transformers_logits(tmp_path, name, provider, tolerance):
    """The GPUs' layouts run on the CPU here, and on their providers in tests/wine and tests/webgpu."""
    convert(cases.write_model(tmp_path / "source", name), tmp_path / "model", provider, "fp32")

    np.testing.assert_allclose(last_logits(tmp_path / "model"), cases.expected(name), atol=tolerance)


def blocks_and_steps(matrix, bits):
    """Cut the rows into blocks of 32, and give each the step that puts its largest weight on the lowest level."""
    blocks = matrix.astype(np.float32).reshape(len(matrix), -1, 32)
    most, least = blocks.max(-1, keepdims=True), blocks.min(-1, keepdims=True)
    return blocks, np.where(most > -least, most, least) / -(2 ** (bits - 1))


def rounded(matrix, bits, scale_type):
    """Quantise and dequantise without the converter's arithmetic, by searching all levels for the nearest one."""
    blocks, steps = blocks_and_steps(matrix, bits)
    levels = steps.astype(scale_type).astype(np.float32) * np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1))
    nearest = np.abs(blocks[..., None] - levels[..., None, :]).argmin(-1)
    return np.take_along_axis(levels, nearest, -1).reshape(matrix.shape).astype(np.float32)


def without_int8_arithmetic(model):
    for node in model.graph.node:
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 1


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("provider", "tolerance"), [("cpu", 1e-3), ("dml", 0.03), ("webgpu", 0.03)])
def test_a_quantised_model_gives_the_logits_of_independently_rounded_weights(tmp_path, bits, provider, tolerance):
    write_tiny_checkpoint(source := tmp_path / "source")
    convert(source, model := tmp_path / "quantised", provider, f"int{bits}")
    weights, scale_type = load_file(source / "model.safetensors"), np.float32 if provider == "cpu" else np.float16
    for name, matrix in weights.items():
        if "embed_tokens" in name:
            weights[name] = matrix.astype(np.float16).astype(np.float32)
        elif matrix.ndim == 2:
            weights[name] = rounded(matrix, 8 if "lm_head" in name else bits, scale_type)
    save_file(weights, source / "model.safetensors")
    convert(source, tmp_path / "reference", "cpu", "fp32")
    expected = last_logits(tmp_path / "reference")

    # The CPU also rounds its activations to 8 bits. That noise could hide a fault, so the tight check goes without it.
    np.testing.assert_allclose(last_logits(model), expected, atol=0.25)
    edit_graph(model, without_int8_arithmetic)
    np.testing.assert_allclose(last_logits(model), expected, atol=tolerance)


@pytest.mark.parametrize("bits", [8, 4])
def test_each_stored_weight_is_within_half_a_step_of_the_checkpoints(tmp_path, bits):
    """DirectML's layout packs no projections together, so each MatMulNBits holds one of the checkpoint's matrices."""
    convert(source := cases.write_model(tmp_path / "source", "llama"), tmp_path / "model", "dml", f"int{bits}")
    originals = {name: array for shard in source.glob("*.safetensors") for name, array in load_file(shard).items()}
    graph = onnx.load(tmp_path / "model" / "model.onnx").graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "MatMulNBits"]
    assert len(nodes) == 2 * len(cases.ALL) + 1

    for node in nodes:
        name = node.name[1:].replace("/attn/", "/self_attn/").replace("/MatMul", "/weight").replace("/", ".")
        width, codes, scales = 8 if "lm_head" in name else bits, stored[node.input[1]], stored[node.input[2]]
        blocks, steps = blocks_and_steps(originals[name], width)
        if width == 4:  # the operator reads the low half of each byte first
            codes = np.stack([codes % 16, codes // 16], -1).reshape(blocks.shape)
        highest = 2 ** (width - 1) - 1
        restored = (codes.astype(np.float32) - highest - 1) * scales[..., None]
        # The levels reach one step less far on one side, and a weight beyond the last can be a whole step away.
        allowed = np.where(blocks * np.sign(steps) > highest * np.abs(steps), 1, 0.5) * np.abs(steps)
        assert (np.abs(restored - blocks) <= allowed + 1e-7).all(), name


def test_a_wide_model_gets_wide_blocks_where_its_rows_allow_and_stays_close(tmp_path):
    write_tiny_checkpoint(tmp_path / "source", spread=0.03, hidden_size=768, intermediate_size=96)
    for precision in "fp32", "int8":
        convert(tmp_path / "source", tmp_path / precision, "cpu", precision)

    assert "blocks of 64, 8-bit in blocks of 32" in read_graph_facts(open_folder(tmp_path / "int8")).quantisation
    assert np.corrcoef(last_logits(tmp_path / "int8"), last_logits(tmp_path / "fp32"))[0, 1] > 0.999


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_reading_in_small_slices_gives_the_same_files(checkpoint, tmp_path, monkeypatch, precision):
    convert(checkpoint, tmp_path / "whole", "cpu", precision)
    monkeypatch.setattr("engine.models.convert.graph._SLICE_VALUES", 3000)
    convert(checkpoint, tmp_path / "sliced", "cpu", precision)

    assert file_hashes(tmp_path / "sliced") == file_hashes(tmp_path / "whole")


def test_the_context_ends_where_a_sliding_window_would_begin_to_matter(tmp_path):
    convert(cases.write_model(tmp_path / "source", "mistral"), tmp_path / "model", "dml", "fp32")

    assert open_folder(tmp_path / "model").config.model.context_length == 256


def test_chat_computes_only_the_last_logits_while_the_folder_keeps_them_all(tiny, home):
    mounter = Mounter(AdapterStore(home), home / "cache")
    mount = mounter.mount(Library(home).find(str(tiny)), open_folder(tiny), "cpu", None, False, last_logits=True)

    whole, last = (cpu_generator(tiny, cases.TOKENS, each).get_output("logits") for each in (None, mount))

    assert (whole.shape[1], last.shape[1]) == (len(cases.TOKENS), 1)
    np.testing.assert_allclose(last[0, 0], whole[0, -1], atol=1e-5)
