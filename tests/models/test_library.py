import json
import shutil

import pytest

from engine.errors import UsageError, UserError
from engine.models.folder import file_hashes
from engine.models.library import Library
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

    assert library.prepare(model, "cpu", progress.append).path == model.path and not progress
    converted = library.prepare(model, "dml", progress.append)

    assert converted.config.model.decoder.session_options.provider_options == [{"dml": {}}]
    assert progress[0].label == "Converting for DirectML"
    assert not any(path.is_dir() for path in model.path.iterdir())


def test_the_library_can_be_moved(library, checkpoint, tmp_path):
    library.add(checkpoint, None, None, "cpu", quietly)

    moved = Library(library.root.rename(tmp_path / "elsewhere"))

    assert (moved.find("tiny").path / "model.onnx").exists()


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
        if progress.done == 2:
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
