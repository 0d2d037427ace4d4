import json
import os
import shutil

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

from engine.events import ModelLoaded
from engine.models.convert import convert
from engine.models.folder import file_hashes, open_folder
from engine.models.library import Library
from engine.models.lora import container, graft, weight_files
from engine.models.lora.base_model import open_base, other_base_notice
from engine.models.lora.matrices import AdapterError, Pair, Place, named_tensors
from engine.models.lora.mounting import Mount, Mounter
from engine.models.lora.store import AdapterStore, read_adapter
from tests.reference import cases
from tests.support import case, dmlchat, dmlchat_json, posix_only
from tests.support.models import cpu_generator, last_logits


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """The same weights with q, k and v fused (cpu) and apart (dml, which is also fp16)."""
    root = tmp_path_factory.mktemp("bases")
    cases.write_model(root / "source", "llama")
    for provider in "cpu", "dml":
        convert(root / "source", root / provider, provider, "fp32")
    return root


@pytest.fixture
def logits_with(home):
    def run(folder, adapter, constants=False):
        mounter = Mounter(AdapterStore(home / "adapters"), home / "cache")
        mount = mounter.mount(
            Library(home).find(str(folder)), open_folder(folder), "cpu", adapter and str(adapter), constants
        )
        return last_logits(folder, mount)

    return run


@pytest.mark.parametrize("constants", [False, True], ids=["switchable", "constants"])
@pytest.mark.parametrize("kind", cases.ADAPTERS)
def test_each_kind_of_adapter_gives_pefts_logits(bases, logits_with, tmp_path, kind, constants):
    adapter = cases.write_adapter(tmp_path / kind, kind)
    assert np.abs(cases.expected(kind) - cases.expected("llama")).max() > 0.2

    np.testing.assert_allclose(logits_with(bases / "cpu", adapter, constants), cases.expected(kind), atol=1e-3)
    np.testing.assert_allclose(logits_with(bases / "dml", adapter, constants), cases.expected(kind), atol=0.04)


@pytest.mark.parametrize("layout", ["cpu", "dml"])
def test_an_adapter_with_fused_projections_fits_either_layout(bases, logits_with, tmp_path, layout):
    apart, fused = read_adapter(cases.write_adapter(tmp_path / "apart", "everything")).lora, {}
    for layer in range(2):
        for whole, parts in ("qkv_proj", cases.ALL[:3]), ("gate_up_proj", cases.ALL[4:6]):
            pairs = [apart.pop(Place(layer, part)) for part in parts]
            b = np.block([[p.b if p is q else np.zeros((8, q.b.shape[1])) for q in pairs] for p in pairs])
            fused[Place(layer, whole)] = Pair(np.hstack([p.a for p in pairs]), b.astype(np.float32))
    (tmp_path / "fused.onnx_adapter").write_bytes(container.write_container(named_tensors(apart | fused)))

    found = logits_with(bases / layout, tmp_path / "fused.onnx_adapter")

    np.testing.assert_allclose(found, cases.expected("everything"), atol=1e-3 if layout == "cpu" else 0.04)


def test_a_file_from_the_runtimes_own_writer_with_olives_spelling_is_read(bases, logits_with, tmp_path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    tensors = named_tensors(read_adapter(cases.write_adapter(tmp_path / "peft", "q-and-v")).lora)
    arrays = {
        name.replace(".attn.", ".self_attn.").replace(".MatMul", ""): np.ascontiguousarray(t)
        for name, t in tensors.items()
    }
    writer = ort.AdapterFormat()
    writer.set_parameters({name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()})
    writer.export_adapter(str(tmp_path / "olive.onnx_adapter"))

    np.testing.assert_allclose(
        logits_with(bases / "cpu", tmp_path / "olive.onnx_adapter"), cases.expected("q-and-v"), atol=1e-3
    )


@pytest.mark.parametrize("has_defaults", [True, False])
def test_a_base_that_has_lora_inputs_is_used_as_it_is(bases, logits_with, home, tmp_path, has_defaults):
    folder = open_folder(shutil.copytree(bases / "dml", tmp_path / "olive"))
    base = open_base(folder)
    model = graft.with_inputs(folder, base, [place for place in base.slots if place.module in cases.ALL[:3]], 1)
    if not has_defaults:
        del model.graph.initializer[-12:]
    for value in *model.graph.input, *model.graph.initializer:
        value.name = value.name.replace(".attn.", ".self_attn.") if ".lora_" in value.name else value.name
    for node in model.graph.node:
        node.input[:] = [name.replace(".attn.", ".self_attn.") if ".lora_" in name else name for name in node.input]
    folder.graph_path.write_bytes(model.SerializeToString())
    adapter = cases.write_adapter(tmp_path / "peft", "q-and-v")

    np.testing.assert_allclose(logits_with(folder.path, adapter), cases.expected("q-and-v"), atol=0.04)
    np.testing.assert_allclose(logits_with(folder.path, None), cases.expected("llama"), atol=0.04)
    assert not list((home / "cache").glob("*.onnx"))
    np.testing.assert_allclose(logits_with(folder.path, adapter, True), cases.expected("q-and-v"), atol=0.04)
    with pytest.raises(AdapterError, match="no such LoRA input"):
        logits_with(folder.path, cases.write_adapter(tmp_path / "more", "everything"))


def inline_weights(source, folder):
    shutil.copytree(source, folder)
    (folder / "model.onnx").write_bytes(onnx.load(folder / "model.onnx").SerializeToString())
    (folder / "model.onnx.data").unlink()


def linked_like_the_hub_cache(source, folder):
    folder.mkdir()
    (blobs := folder.with_name("blobs")).mkdir()
    for number, file in enumerate(source.iterdir()):
        (folder / file.name).symlink_to(shutil.copy(file, blobs / str(number)))


@pytest.mark.parametrize(
    "make", [shutil.copytree, inline_weights, pytest.param(linked_like_the_hub_cache, marks=posix_only)]
)
async def test_the_users_files_are_neither_changed_nor_copied(service, bases, home, tmp_path, make):
    make(bases / "cpu", folder := tmp_path / "mine")
    before, adapter = file_hashes(folder), str(cases.write_adapter(tmp_path / "peft", "q-and-v"))

    outcome = await service.ask(case(folder, adapter=adapter))

    assert sum(file.stat().st_size for file in (home / "cache").iterdir()) < 100_000
    assert (outcome.error, outcome.text) == (None, (await service.ask(case(bases / "cpu", adapter=adapter))).text)
    assert file_hashes(folder) == before


@pytest.mark.parametrize("layout", ["cpu", "dml"])
async def test_switching_needs_no_reload_and_none_gives_the_base_text_again(service, events, bases, tmp_path, layout):
    plain = await service.ask(case(bases / layout, max_tokens=16))
    for kind in "q-and-v", "rslora":
        await service.add_adapter(str(cases.write_adapter(tmp_path / kind, kind)), str(bases / layout), lambda _: None)
    events.clear()

    order = ["q-and-v", None, "rslora", "q-and-v", None]
    outcomes = [await service.ask(case(bases / layout, adapter=name, max_tokens=16)) for name in order]

    texts = [outcome.text for outcome in outcomes]
    assert [outcome.adapter for outcome in outcomes] == order and len(events.of(ModelLoaded)) == 1
    assert texts[1] == texts[4] == plain.text and texts[0] == texts[3] and len(set(texts)) == 3


def with_tensors(change):
    def damage(folder):
        tensors = {name: array.copy() for name, array in load_file(folder / "adapter_model.safetensors").items()}
        save_file(change(tensors), folder / "adapter_model.safetensors")

    return damage


def with_config(**changes):
    def damage(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (with_config(use_dora=True), "DoRA"),
        (with_config(modules_to_save=["lm_head"]), "saved modules"),
        (with_config(peft_type="IA3"), "IA3"),
        (with_config(init_lora_weights="pissa_niter_4"), "changes the base weights"),
        (with_tensors(lambda t: t | {"base_model.model.lm_head.lora_A.weight": np.ones((4, 128))}), "lm_head"),
        (
            with_tensors(lambda t: t | {n.replace(".layers.", ".vision_tower.layers."): a for n, a in t.items()}),
            "vision_tower",
        ),
        (with_tensors(lambda t: dict(list(t.items())[1:])), "do not belong together"),
        (with_tensors(lambda t: {name: array * np.nan for name, array in t.items()}), "NaN"),
        (with_tensors(lambda t: {name.replace("layers.1", "layers.7"): a for name, a in t.items()}), "layer 7"),
        (
            with_tensors(lambda t: {n: np.tile(a, (1, 2)) if "lora_A" in n else a for n, a in t.items()}),
            "another shape",
        ),
        (
            with_tensors(lambda t: {n: np.tile(a, (2, 1)) if "lora_B" in n else a for n, a in t.items()}),
            "another shape",
        ),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("version https://git-lfs"), "LFS"),
        (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "PyTorch"),
    ],
)
async def test_what_cannot_be_applied_whole_is_refused_with_the_reason(service, bases, tmp_path, damage, words):
    damage(folder := cases.write_adapter(tmp_path / "bad", "q-and-v"))

    with pytest.raises(AdapterError, match=words):
        await service.add_adapter(str(folder), str(bases / "cpu"), lambda _: None)
    with pytest.raises(AdapterError, match=words):
        await service.ask(case(bases / "cpu", adapter=str(folder)))
    assert service.adapters.names() == []


def test_a_cut_off_onnx_adapter_is_refused_wherever_it_is_cut(tmp_path):
    whole = container.write_container(named_tensors({Place(0, "q_proj"): Pair(np.ones((8, 2)), np.ones((2, 8)))}))
    for length in range(0, len(whole) - 8, 7):
        (path := tmp_path / "cut.onnx_adapter").write_bytes(whole[:length])
        with pytest.raises(AdapterError):
            read_adapter(path)


def test_only_another_base_model_gets_a_warning():
    for trained_on in "unsloth/Phi-3-mini-4k-instruct-bnb-4bit", "D:\\models\\phi-3-mini-4k-instruct\\", None:
        assert not other_base_notice("a", trained_on, "microsoft/Phi-3-mini-4k-instruct-onnx")
    for trained_on in "microsoft/Phi-3-mini-128k-instruct", "out/base":
        assert f"trained on {trained_on}" in other_base_notice("a", trained_on, "microsoft/Phi-3-mini-4k-instruct")


def test_the_commands_add_from_the_hub_list_what_fits_ask_and_remove(hub, checkpoint, tmp_path):
    hub.publish("acme/tiny", checkpoint)
    hub.publish("acme/ours", cases.write_adapter(tmp_path / "ours", "q-and-v", base_model_name_or_path="acme/tiny"))
    foreign = cases.write_adapter(tmp_path / "foreign", "q-and-v", base_model_name_or_path="acme/other")
    dmlchat_json("models", "pull", "acme/tiny", "--device", "cpu")

    assert dmlchat_json("adapters", "add", "acme/ours", "--model", "tiny") == {"name": "ours"}
    assert "trained on acme/other" in dmlchat("adapters", "add", foreign, "--model", "tiny").stderr
    assert len(dmlchat_json("adapters", "list", "--model", "tiny")["adapters"]) == 2
    warned = dmlchat_json("ask", "Hi", "--adapter", "foreign", "--device", "cpu", "--max-tokens", 1)
    assert "trained on acme/other" in warned["notices"][0]
    assert dmlchat_json("ask", "Hi", "--adapter", "ours", "--device", "cpu", "--max-tokens", 1)["adapter"] == "ours"
    dmlchat_json("adapters", "remove", "foreign")
    assert len(dmlchat_json("adapters")["adapters"]) == 1 and foreign.exists()


@pytest.mark.parametrize("constants", [False, True], ids=["switchable", "constants"])
def test_a_graph_with_an_adapter_and_only_the_last_logits_is_written_once(bases, home, tmp_path, constants):
    folder, adapter = bases / "cpu", str(cases.write_adapter(tmp_path / "peft", "q-and-v"))
    mounter, model = Mounter(AdapterStore(home / "adapters"), home / "cache"), Library(home).find(str(folder))

    mount = mounter.mount(model, open_folder(folder), "cpu", adapter, constants, last_logits=True)

    assert list((home / "cache").glob("*.onnx")) == [mount.graph] and mount.switchable != constants
    logits = cpu_generator(folder, cases.TOKENS, mount).get_output("logits")
    assert logits.shape[1] == 1
    np.testing.assert_allclose(logits[0, 0, cases.KEPT], cases.expected("q-and-v"), atol=1e-3)


def test_a_cache_that_cannot_be_written_stops_an_adapter_but_not_a_plain_chat(bases, home, tmp_path):
    (cache := tmp_path / "not a folder").touch()
    folder, adapter = open_folder(bases / "cpu"), str(cases.write_adapter(tmp_path / "peft", "q-and-v"))
    mounter, model = Mounter(AdapterStore(home / "adapters"), cache), Library(home).find(str(folder.path))

    assert mounter.mount(model, folder, "cpu", None, False, last_logits=True) == Mount()
    with pytest.raises(OSError):
        mounter.mount(model, folder, "cpu", adapter, True, last_logits=True)


@pytest.mark.parametrize(
    ("file", "content"), [("weights.safetensors", None), ("weights.safetensors", "cut"), ("adapter.json", None)]
)
async def test_a_damaged_adapter_costs_only_itself_and_no_weights_are_read_unless_chosen(
    service, bases, tmp_path, monkeypatch, file, content
):
    for name in "good", "bad":
        await service.add_adapter(str(cases.write_adapter(tmp_path / name, "q-and-v")), None, lambda _: None)
    path = service.adapters.root / "bad" / file
    path.write_text(content) if content else path.unlink()

    with monkeypatch.context() as patch:
        patch.delattr(weight_files, "load_file")
        assert (await service.ask(case(bases / "cpu"))).status == "ok"
        assert await service.adapters_for(str(bases / "cpu")) == ["good"]

    assert [each["damaged"] for each in dmlchat_json("adapters", "list")["adapters"]] == [True, False]
    await service.add_adapter(str(tmp_path / "bad"), None, lambda _: None)
    assert (await service.ask(case(bases / "cpu", adapter="bad"))).status == "ok"


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_cut_file_in_the_cache_is_made_again(bases, home, tmp_path, is_restarted):
    folder, adapter = open_folder(bases / "cpu"), str(cases.write_adapter(tmp_path / "peft", "q-and-v"))
    arguments = Library(home).find(str(folder.path)), folder, "cpu", adapter, False
    first, second = (Mounter(AdapterStore(home / "adapters"), home / "cache") for _ in range(2))
    mount, whole = first.mount(*arguments), file_hashes(home / "cache")
    for path in mount.graph, mount.file:
        os.truncate(path, 100)

    assert (second if is_restarted else first).mount(*arguments) == mount and file_hashes(home / "cache") == whole


@posix_only
def test_a_full_disk_while_an_adapter_is_stored_is_named_and_leaves_nothing(home, tmp_path):
    def limit_files():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    source = cases.write_adapter(tmp_path / "peft", "q-and-v")

    assert "free disk space" in dmlchat_json("adapters", "add", source, status=1, preexec_fn=limit_files)["error"]
    assert not list(home.rglob("*.safetensors"))
