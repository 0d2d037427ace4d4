"""A model is data: it loads no library, writes no file and reads none outside its folder."""

import shutil
import sys

import onnx
import pytest

from engine import models
from engine.base.errors import UserError
from engine.models import weights
from engine.models.allowed_options import vet
from engine.models.check import inspect_model
from tests.reference import cases
from tests.support import case, dmlchat_json, posix_only
from tests.support.models import edit_json

LIBRARY = "ops.dll" if sys.platform == "win32" else "libops.so"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def set_options(model, **options):
    edit_json(model / "genai_config.json", lambda c: c["model"]["decoder"]["session_options"].update(options))


def found(model):
    return [finding.id for finding in inspect_model(model, "cpu").findings]


def move_weights(model, location):
    graph = onnx.load(model / "model.onnx", load_external_data=False)
    weights.relocate(graph, {"model.onnx.data": location})
    (model / "model.onnx").write_bytes(graph.SerializeToString())


async def test_a_library_reaches_the_runtime_only_while_the_consent_holds(service, model):
    (model / LIBRARY).write_text("This is no library, so the runtime names it when it tries to load it.")
    set_options(model, custom_ops_library=LIBRARY)

    refused = await service.ask(case(model), force=True)
    assert refused.blocked and refused.findings[0].id == "model-native-code"
    with pytest.raises(UserError, match="run its own code"):
        await service.host.run(case(model), safety_checks=False)

    models.allow_code(models.native_code(models.open_folder(model)))
    tried = await service.ask(case(model))
    assert not tried.blocked and LIBRARY in tried.error

    (model / LIBRARY).write_text("Another one")
    assert "have changed since" in (await service.ask(case(model))).findings[0].evidence


def test_the_commands_find_a_library_and_take_consent_only_when_it_is_given(model):
    (model / LIBRARY).touch()
    set_options(model, custom_ops_library=LIBRARY)

    assert dmlchat_json("check", model, status=1)["findings"][0]["id"] == "model-native-code"
    assert "Nothing was allowed" in dmlchat_json("models", "allow-code", model, status=1)["error"]
    assert list(dmlchat_json("models", "allow-code", model, "--yes")["libraries"]) == [LIBRARY]
    assert found(model) == []
    dmlchat_json("models", "allow-code", model, "--withdraw")
    assert found(model) == ["model-native-code"]


@pytest.mark.parametrize("safety_checks", [True, False])
async def test_an_option_that_writes_a_file_never_reaches_the_runtime(service, model, tmp_path, safety_checks):
    (outside := tmp_path / "outside").mkdir()
    set_options(model, enable_profiling=str(outside / "profile"), optimized_model_filepath=str(outside / "m.onnx"))
    assert (await service.ask(case(model))).blocked

    outcome = await service.host.run(case(model), force=True, safety_checks=safety_checks)
    await service.host.unload()

    assert outcome.status == "ok" and "enable_profiling" in outcome.notices[0] and not list(outside.iterdir())


@pytest.mark.parametrize(
    "part",
    [
        {"vision": {"session_options": {"enable_profiling": "x"}}},
        {"decoder": {"pipeline": [{"stage": {"session_options": {"config_entries": {"ep.context_file_path": "x"}}}}]}},
        {"decoder": {"session_options": {"provider_options": [{"webgpu": {"dawnProcTable": "1234"}}]}}},
        {"embedding": {"session_options": {"provider_options": [{"qnn": {"backend_path": "x"}}]}}},
        {"decoder": {"run_options": {"not.invented.yet": "x"}}},
    ],
)
def test_only_listed_options_pass_in_any_part_of_a_model(part):
    vetted = vet({"model": part})

    assert len(vetted.left_out) == 1 and "'x'" not in str(vetted.config) and "1234" not in str(vetted.config)


def test_a_repeated_key_hides_nothing(model):
    config = model / "genai_config.json"
    hidden = '"session_options": {"enable_profiling": "x"}, "session_options"'
    config.write_text(config.read_text().replace('"session_options"', hidden))

    assert found(model) == ["model-option-not-allowed"]


@pytest.mark.parametrize("location", ["../other/w.bin", "sub/../../other/w.bin", "{outside}", "..\\other\\w.bin"])
async def test_weights_outside_the_folder_are_refused_with_any_rewrite_of_the_graph(service, model, tmp_path, location):
    (tmp_path / "other").mkdir()
    outside = (model / "model.onnx.data").rename(tmp_path / "other" / "w.bin")
    move_weights(model, location.format(outside=outside))
    adapter = str(cases.write_adapter(tmp_path / "peft", "q-and-v"))

    assert (await service.ask(case(model), force=True)).findings[0].id == "model-outside-file"
    with pytest.raises(UserError, match="outside its folder"):
        await service.host.run(case(model, adapter=adapter), safety_checks=False)


@posix_only
async def test_a_link_may_lead_into_the_hubs_cache_and_nowhere_else(service, tiny, model, tmp_path):
    cached = tmp_path / "models--acme--tiny"
    shutil.copytree(tiny, cached / "blobs")
    (snapshot := cached / "snapshots" / "abc").mkdir(parents=True)
    for file in tiny.iterdir():
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    (model / "model.onnx.data").unlink()
    (model / "model.onnx.data").symlink_to(tiny / "model.onnx.data")

    assert (await service.ask(case(snapshot))).status == "ok"
    assert found(model) == ["model-outside-file"]


@pytest.mark.parametrize("part", ["vision", "embedding", "speech"])
def test_each_part_of_a_model_needs_its_graph(model, part):
    edit_json(model / "genai_config.json", lambda config: config["model"].update({part: {"filename": "part.onnx"}}))
    assert found(model) == ["model-file-missing"]

    (model / "part.onnx").write_bytes((model / "model.onnx").read_bytes()[:-99])
    assert found(model) == ["model-file-damaged"]


def test_a_pipeline_needs_its_graphs(model):
    stages = {"filename": "", "pipeline": [{"first": {"filename": "first.onnx"}}]}
    edit_json(model / "genai_config.json", lambda config: config["model"]["decoder"].update(stages))

    assert found(model) == ["model-file-missing"]
