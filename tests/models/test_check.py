import shutil

import pytest

from engine.inference.preflight import Preflight
from engine.models.convert import convert
from engine.models.folder import file_hashes
from engine.providers.devices import Device
from tests.support import case, dmlchat_json
from tests.support.models import add_five_dimensional_matmul, edit_json

GPU = Device("gpu:0", "GPU", "dml", "discrete", "pci:gpu", 2**33)
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def config(change):
    return lambda folder: edit_json(folder / "genai_config.json", change)


def foreign(name):
    def replace(folder):
        (folder / "genai_config.json").rename(folder / "config.json")
        (folder / name).touch()

    return replace


def only_a_template_for_tools(folder):
    edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template=[{"name": "tools", "template": "x"}]))


def truncate(folder):
    with (folder / "model.onnx.data").open("r+b") as file:
        file.truncate(5000)


@pytest.fixture
def for_directml(checkpoint, tmp_path):
    convert(checkpoint, tmp_path / "model", "dml", "int8")
    return tmp_path / "model"


async def test_a_sound_model_has_no_findings(for_directml):
    assert (await Preflight().check(for_directml, GPU, None)).findings == []


@pytest.mark.parametrize(
    ("damage", "issue", "level", "words"),
    [
        (add_five_dimensional_matmul, "tensor-rank-unsupported", "warning", "/extra/MatMul"),
        (
            config(lambda c: c["search"].update(past_present_share_buffer=False)),
            "share-buffer-shape",
            "corrected",
            "memory",
        ),
        (lambda f: (f / "model.onnx.data").unlink(), "model-file-missing", "problem", "model.onnx.data"),
        (lambda f: (f / "tokenizer.json").unlink(), "model-file-missing", "problem", "tokenizer.json"),
        (truncate, "model-file-damaged", "problem", "5,000 bytes"),
        (lambda f: (f / "model.onnx").write_text(POINTER), "model-file-damaged", "problem", "LFS"),
        (lambda f: (f / "model.onnx.data").write_text(POINTER), "model-file-damaged", "problem", "LFS"),
        (foreign("model.gguf"), "model-file-missing", "problem", "GGUF"),
        (foreign("pytorch_model.bin"), "model-file-missing", "problem", "PyTorch"),
        (lambda f: (f / "genai_config.json").write_text("// mine\n{}"), "config-parse", "problem", "line 1"),
        (
            config(lambda c: c["search"].update(warmth=1, chill={})),
            "config-parse",
            "corrected",
            "search.warmth, search.chill",
        ),
        (config(lambda c: c["model"]["decoder"].update(novel=[1])), "config-parse", "warning", "model.decoder.novel"),
        (lambda f: (f / "tokenizer_config.json").unlink(), "no-chat-template", "corrected", "plain transcript"),
        (lambda f: (f / "chat_template.jinja").touch(), "no-chat-template", "corrected", "plain transcript"),
        (only_a_template_for_tools, "no-chat-template", "corrected", "plain transcript"),
    ],
)
async def test_each_fault_is_named_from_the_files(for_directml, damage, issue, level, words):
    damage(for_directml)

    (finding,) = (await Preflight().check(for_directml, GPU, None)).findings

    assert (finding.id, finding.level) == (issue, level) and words in finding.evidence


async def test_a_cpu_build_is_a_fault_only_on_directml(service, tiny):
    assert "built for the CPU" in (await Preflight().check(tiny, GPU, None)).findings[0].title
    assert (await service.check(str(tiny), "cpu", None, lambda _: None)).findings == []


async def test_corrections_are_shown_and_made_in_memory_and_a_warning_can_be_overridden(service, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config(lambda c: c["search"].update(warmth=1, chunk_size=64))(folder)
    before = file_hashes(folder)

    corrected = await service.ask(case(folder))
    assert (
        corrected.status == "ok" and "know search.warmth, so" in corrected.notices[0] and file_hashes(folder) == before
    )

    config(lambda c: c["model"].update(novel=1))(folder)
    assert (await service.ask(case(folder))).blocked
    assert (await service.ask(case(folder), force=True)).text == corrected.text


def test_the_command_refuses_a_context_that_cannot_fit(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    config(lambda c: c["model"].update(context_length=2**31 - 1))(folder)

    fine = dmlchat_json("check", folder, "--device", "cpu")
    too_large = dmlchat_json("check", folder, "--device", "cpu", "--context", 2**31 - 1, status=1)

    assert fine["findings"] == [] and fine["memory"]["cache_bytes"] == 2 * 2 * 2 * 32 * 4096 * 4
    assert too_large["findings"][0]["id"] == "out-of-memory"
