import numpy as np
import pytest

from engine.models.convert import checkpoint as checkpoint_module
from engine.models.convert import convert, decoder
from engine.models.folder import file_hashes, open_folder
from engine.models.graph_facts import read_graph_facts
from engine.models.library import Library
from engine.models.lora.mounting import Mounter
from engine.models.lora.store import AdapterStore
from engine.models.tiny import write_tiny_checkpoint
from tests.reference import cases
from tests.support.models import cpu_generator, last_logits


@pytest.mark.parametrize("name", cases.MODELS)
@pytest.mark.parametrize(("provider", "tolerance"), [("cpu", 1e-3), ("dml", 0.03), ("webgpu", 0.03)])
def test_each_family_gives_transformers_logits(tmp_path, name, provider, tolerance):
    """The GPUs' layouts run on the CPU here, and on their providers in tests/wine and tests/webgpu."""
    convert(cases.write_model(tmp_path / "source", name), tmp_path / "model", provider, "fp32")

    np.testing.assert_allclose(last_logits(tmp_path / "model"), cases.expected(name), atol=tolerance)


@pytest.mark.parametrize(("precision", "least"), [("int8", 0.995), ("int4", 0.8)])
def test_quantised_weights_stay_close(tmp_path, precision, least):
    convert(cases.write_model(tmp_path / "source", "llama"), tmp_path / "model", "cpu", precision)

    assert np.corrcoef(last_logits(tmp_path / "model"), cases.expected("llama"))[0, 1] > least


def test_a_wide_model_gets_wide_blocks_where_its_rows_allow_and_stays_close(tmp_path):
    write_tiny_checkpoint(tmp_path / "source", spread=0.03, hidden_size=768, intermediate_size=96)
    for precision in "fp32", "int8":
        convert(tmp_path / "source", tmp_path / precision, "cpu", precision)

    assert "blocks of 64, 8-bit in blocks of 32" in read_graph_facts(open_folder(tmp_path / "int8")).quantisation
    assert np.corrcoef(last_logits(tmp_path / "int8"), last_logits(tmp_path / "fp32"))[0, 1] > 0.999


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_reading_in_small_slices_gives_the_same_files(checkpoint, tmp_path, monkeypatch, precision):
    convert(checkpoint, tmp_path / "whole", "cpu", precision)
    monkeypatch.setattr(checkpoint_module, "_SLICE_VALUES", 3000)
    monkeypatch.setattr(decoder, "_TRANSPOSE_VALUES", 3000)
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
