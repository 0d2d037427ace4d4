"""Each family on the CPU, from safetensors and from GGUF, against transformers."""

import asyncio
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine.base.errors import UserError
from engine.models.convert import convert
from engine.models.folder import is_direct_only
from tests.reference import families
from tests.support import case, on
from tests.support.families import CHUNK_TOKENS, QUANTISED, plan_for, two_turns, write_quantised
from tests.support.models import edit_json

# llama.cpp's converter leaves out Mistral's window.
RUNS = [(n, kind) for n in families.NAMES for kind in ("safetensors", "gguf") if (n, kind) != ("mistral", "gguf")]


def seen_on_cpu(folder, name, kind, precision):
    return two_turns(asyncio.run(plan_for(families.source(folder, name, kind), "cpu", precision)), folder / name)


@pytest.mark.parametrize(("name", "kind"), RUNS)
def test_logits_match_past_the_window_and_the_next_turn_reads_only_its_end(family_files, name, kind):
    seen = seen_on_cpu(family_files, name, kind, "fp32")

    assert seen["logit_error"] < 0.001 and seen["token_error"] < 0.001
    assert seen["read_again"] <= CHUNK_TOKENS


@pytest.mark.parametrize("name", ["granite4", "gemma4-small", "qwen3.5", "gpt-oss", "smolvlm"])
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_weights_stay_close(family_files, name, precision):
    assert seen_on_cpu(family_files, name, "safetensors", precision)["logit_error"] < 0.3


def test_a_file_with_every_quantised_type_matches_its_dequantised_copy(tmp_path):
    write_quantised(tmp_path / QUANTISED)

    assert seen_on_cpu(tmp_path, QUANTISED, "gguf", None)["logit_error"] < 0.1


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3"])
async def test_the_first_releases_families_run_on_both_backends_even_from_gguf(service, family_files, name):
    model = await service.add(families.source(family_files, name, "gguf"), "cpu", lambda _: None, precision="fp32")

    direct, genai = [await service.ask(on(each, case(model.name, temperature=0))) for each in ("direct", "genai")]

    assert (direct.backend, genai.backend, genai.status) == ("direct", "genai", "ok")
    assert direct.text == genai.text and not is_direct_only(model.path)


async def test_a_model_that_only_direct_runs_says_so_on_genai_and_is_never_sent_there(service, family_files, home):
    model = await service.add(family_files / "lfm2", "cpu", lambda _: None)
    (home / "cache").touch()
    with pytest.raises(UserError, match="could not be saved") as refusal:
        await service.ask(on("auto", case(model.name)))
    assert "genai" not in str(refusal.value).replace(str(home), "")
    (home / "cache").unlink()

    assert (await service.ask(on("auto", case(model.name)))).backend == "direct"
    with pytest.raises(UserError, match="direct"):
        await service.ask(on("genai", case(model.name)))


def test_experts_are_refused_for_directml_with_the_next_step(family_files, tmp_path):
    with pytest.raises(UserError, match=r"mixture of experts.*--device cpu.*--device webgpu"):
        convert(family_files / "qwen3-moe", tmp_path / "out", "dml", None)


def test_a_variant_with_unknown_parts_is_refused_instead_of_answering_wrongly(family_files, tmp_path):
    shutil.copytree(family_files / "granite4", hybrid := tmp_path / "hybrid")
    edit_json(hybrid / "config.json", lambda config: config.update(layer_types=["mamba", "attention"]))
    shutil.copytree(family_files / "smollm3", gated := tmp_path / "gated")
    extra = {"model.layers.0.self_attn.new_gate.weight": np.ones(4, np.float32)}
    save_file(load_file(gated / "model.safetensors") | extra, gated / "model.safetensors")

    for folder, cause in (hybrid, "mamba"), (gated, "new_gate"):
        with pytest.raises(UserError, match=cause):
            convert(folder, tmp_path / "out", "cpu", None)
        assert not (tmp_path / "out").exists()
