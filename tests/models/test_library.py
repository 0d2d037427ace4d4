import json
import shutil
import subprocess
import sys

import pytest

from engine.base.errors import UsageError, UserError
from engine.models.discovery import discover
from engine.models.folder import file_hashes, open_folder
from engine.models.library import Library
from tests.support import ROOT, dmlchat_json
from tests.support.models import edit_json


def quietly(_):
    pass


@pytest.fixture
def library(home):
    return Library(home / "models")


def test_a_genai_folder_is_used_in_place_and_never_deleted(library, tiny):
    before = file_hashes(tiny)

    model = library.add(tiny / "genai_config.json", None, None, "cpu", quietly)
    assert (model.name, model.path) == ("tiny", tiny.resolve())
    library.remove("TINY")

    assert library.models() == []
    assert file_hashes(tiny) == before


def test_a_checkpoint_is_converted_again_only_when_another_provider_needs_it(library, checkpoint):
    model, progress = library.add(checkpoint, None, None, "cpu", quietly), []

    assert library.prepare(model, "cpu", progress.append) == model.path and not progress
    converted = open_folder(library.prepare(model, "dml", progress.append))

    assert converted.config.model.decoder.session_options.provider_options == [{"dml": {}}]
    assert progress[0].label == "Converting for DirectML"
    assert not any(path.is_dir() for path in model.path.iterdir())


def test_adding_twice_is_harmless_and_names_never_collide(library, checkpoint, tiny):
    names = [library.add(checkpoint, None, precision, "cpu", quietly).name for precision in (None, "int8", "fp32")]

    assert names == ["tiny", "tiny", "tiny-fp32"]
    assert library.add(tiny, None, None, "cpu", quietly).name == "tiny-2"
    with pytest.raises(UserError, match="Another model is named"):
        library.add(tiny, "Tiny", None, "cpu", quietly)


@pytest.mark.parametrize("name", ["../up", "a/b", "a\\b", "", ".hidden", "NUL", "con.x", "dot.", "x" * 101])
def test_a_name_cannot_leave_the_library_or_trip_windows(library, tiny, name):
    with pytest.raises(UsageError):
        library.add(tiny, name, None, "cpu", quietly)


def test_a_cancelled_conversion_leaves_nothing_behind(library, checkpoint):
    def cancel(progress):
        if progress.done > 20:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        library.add(checkpoint, None, None, "cpu", cancel)

    assert library.models() == [] and not list(library.root.rglob("*.data"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"), "LFS pointer"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(model_type="gemma")), "architecture is gemma"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(num_hidden_layers=3)), "lacks the tensor"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(intermediate_size=64)), "has the shape"),
        (lambda f: edit_json(f / "config.json", lambda c: c.update(rope_scaling={"type": "dynamic"})), "dynamic"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
        (lambda f: (f / "model.safetensors").rename(f / "model.gguf"), "GGUF"),
    ],
)
def test_a_bad_folder_is_refused_with_its_cause(library, checkpoint, tmp_path, damage, words):
    damage(folder := shutil.copytree(checkpoint, tmp_path / "bad"))

    with pytest.raises(UserError, match=words):
        library.add(folder, None, None, "cpu", quietly)
    assert library.models() == []


def test_an_entry_from_a_newer_release_is_reported_and_spares_the_rest(library, tiny):
    library.add(tiny, "good", None, "cpu", quietly)
    (library.root / "future").mkdir()
    (library.root / "future" / "model.json").write_text(json.dumps({"version": 2}))

    models, problems = library.scan()

    assert [model.name for model in models] == ["good"]
    assert "newer DML Chat" in problems[0]


@pytest.mark.parametrize(("provider", "variant"), [("cpu", "cpu_and_mobile/cpu-int4"), ("dml", "directml/int4")])
def test_of_a_clone_with_several_variants_the_devices_is_taken(library, tiny, tmp_path, provider, variant):
    for subfolder in "cuda/cuda-int4", "cpu_and_mobile/cpu-int4", "directml/int4":
        shutil.copytree(tiny, tmp_path / "clone" / subfolder)

    assert (
        library.add(tmp_path / "clone", None, None, provider, quietly).path == (tmp_path / "clone" / variant).resolve()
    )


def test_models_in_other_programs_caches_are_found_and_used_in_place(library, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    for place in (
        "hf/hub/models--acme--phi-onnx/snapshots/abc123/cpu/int4",
        ".cache/aigallery/microsoft--phi/main/cpu-int4",
        ".foundry/cache/models/Microsoft/qwen-generic-cpu/v3",
        ".aitk/models/microsoft/mistral/directml",
    ):
        shutil.copytree(tiny, tmp_path / place)

    found = discover(library)
    model = library.add(found[0].path, None, None, "cpu", quietly)

    assert [each.name for each in found] == ["phi-onnx-int4", "cpu-int4", "qwen-generic-cpu", "directml"]
    assert (model.name, model.repository, model.path) == ("phi-onnx-int4", "acme/phi-onnx", found[0].path.resolve())
    assert discover(library) == found[1:]


def test_the_library_moves_to_another_folder_and_takes_only_its_own_files(library, checkpoint, tiny, tmp_path):
    library.add(checkpoint, "ours", None, "cpu", quietly)
    library.add(tiny, "theirs", None, "cpu", quietly)
    (library.root / "notes.txt").touch()
    (tmp_path / "drive" / "photos").mkdir(parents=True)

    assert "inside it" in dmlchat_json("models", "move", library.root / "deeper", status=1)["error"]
    dmlchat_json("models", "move", tmp_path / "drive")

    paths = [model["path"] for model in dmlchat_json("models", "list")["models"]]
    assert paths == [str(tmp_path / "drive" / "dmlchat-models" / "ours" / "cpu"), str(tiny.resolve())]
    assert library.models() == [] and (library.root / "notes.txt").exists()
    (tmp_path / "drive").rename(tmp_path / "unplugged")
    assert "Connect its drive" in dmlchat_json("models", "list")["problems"][0]


def test_what_the_window_imports_at_its_start_needs_no_slow_package():
    modules = ", ".join(f"engine.models.{name}" for name in ("library", "lora.store", "catalog", "folder", "names"))
    script = f"import sys, {modules}; print(*sys.modules)"

    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout

    assert not {"onnx", "numpy", "safetensors", "huggingface_hub", "filelock"} & set(loaded.split())
