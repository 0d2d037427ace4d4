"""GGUF files on the disk: reading them, adding them, finding other programs' files, and refusing bad ones."""

import contextlib
import io
import json
import shutil
import struct
import tracemalloc

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.base.errors import UserError
from engine.case import Message
from engine.models.convert import plan_conversion
from engine.models.convert.ggml_types import unpack
from engine.models.convert.sources.gguf import gguf_source
from engine.models.discovery import discover
from engine.models.gguf.header import read_file_header, read_header
from engine.models.tiny import write_tiny_checkpoint
from engine.prompt.prompter import Prompter
from tests.reference import cases
from tests.support import case, dmlchat_json, on
from tests.support.gguf_files import QUANTISED_TYPES, Type, put_into_ollama, random_blocks, write_gguf
from tests.support.models import write_scripted_checkpoint


@pytest.fixture(scope="module")
def file(checkpoint, tmp_path_factory):
    return write_gguf(tmp_path_factory.mktemp("gguf") / "tiny-Q8_0.gguf", checkpoint, ["Q8_0"])


@pytest.fixture
def user_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path / "user"))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    return tmp_path / "user"


def add(service, path, **options):
    return service.add(path, "cpu", lambda _: None, **options)


async def text_of(service, model, **options):
    outcome = await service.ask(on("direct", case(model.name, temperature=0, **options)))
    assert outcome.status == "ok", outcome.error
    return outcome.text


def state_of(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", QUANTISED_TYPES)
def test_each_type_has_the_weights_that_llama_cpp_reads(kind):
    blocks = random_blocks(kind, 8, 512)
    expected = gguf.dequantize(blocks, Type[kind])

    # Q6_K has a scale for every 16 weights, and is rounded to 8 bits with one for every 32.
    tolerance = abs(expected).max() / 200 if kind == "Q6_K" else 1e-6
    assert abs(unpack(kind, blocks).values() - expected).max() <= tolerance


def test_a_file_is_added_by_itself_keeps_its_quantisation_and_stops_at_its_end_token(tmp_path):
    write_scripted_checkpoint(tmp_path / "source", "Good day, naïve reader")
    path = write_gguf(tmp_path / "alone" / "Greeter-Q4_0.gguf", tmp_path / "source", ["Q4_0"])

    added = dmlchat_json("models", "add", path, "--device", "cpu")
    outcome = dmlchat_json("ask", "Hello", "--model", "Greeter-Q4_0", "--device", "cpu")

    assert (added["quantisation"], added["precision"]) == ("Q4_0", None)
    assert (outcome["text"], outcome["finish_reason"]) == ("Good day, naïve reader", "end")


async def test_a_gguf_base_takes_the_adapter_that_was_trained_on_its_checkpoint(service, checkpoint, tmp_path):
    sources = checkpoint, write_gguf(tmp_path / "base.gguf", checkpoint, ["F32"])
    original, converted = [await add(service, source, precision="fp32") for source in sources]
    quantised = await add(service, write_gguf(tmp_path / "offsets.gguf", checkpoint, ["Q4_1"]))
    await service.add_adapter(str(cases.write_adapter(tmp_path / "poet", "everything")), converted.name, lambda _: None)

    texts = [
        [await text_of(service, model, adapter=adapter, max_tokens=16) for adapter in (None, "poet")]
        for model in (original, converted, quantised)
    ]

    assert texts[0] == texts[1] and all(plain != adapted for plain, adapted in texts)


async def test_any_part_of_a_split_file_adds_the_whole_and_a_missing_one_is_named(service, checkpoint, file, tmp_path):
    write_gguf(tmp_path / "parts" / "split.gguf", checkpoint, ["Q8_0"], split=8)
    parts = sorted((tmp_path / "parts").iterdir())
    hidden = parts[-1].rename(tmp_path / "hidden")
    with pytest.raises(UserError, match=f"{parts[-1].name} is missing"):
        await add(service, parts[0])
    hidden.rename(parts[-1])

    whole = await add(service, parts[1])

    assert whole.name == "split" and await text_of(service, whole) == await text_of(service, await add(service, file))


async def test_lm_studios_and_ollamas_models_are_found_and_added_and_never_changed(
    service, checkpoint, file, user_folder, tmp_path
):
    (studio := user_folder / ".lmstudio" / "models" / "maker" / "tiny-GGUF").mkdir(parents=True)
    shutil.copy(file, studio)
    (studio / "mmproj-tiny-F16.gguf").write_bytes(b"GGUF")
    bare = write_gguf(tmp_path / "bare.gguf", checkpoint, ["Q8_0"], tokenizer__chat_template=None)
    layers = {"model": bare.read_bytes(), "params": json.dumps({"temperature": 0.25, "stop": ["x"]}).encode()}
    put_into_ollama(user_folder / ".ollama" / "models", "tiny", "1b", **layers)
    before = state_of(user_folder)

    found = discover(service.library)
    first, second = [await add(service, each.path) for each in found]

    assert [(each.name, each.owner) for each in found] == [("tiny-Q8_0", "LM Studio"), ("tiny-1b", "Ollama")]
    assert await text_of(service, first) == await text_of(service, second)
    assert (await service.ask(on("direct", case("tiny-1b")))).search["temperature"] == 0.25
    assert discover(service.library) == []
    await service.remove(first.name)
    await service.remove(second.name)
    assert state_of(user_folder) == before


async def test_a_sentencepiece_vocabulary_joins_by_score_and_falls_back_to_bytes(service, tmp_path):
    pieces = ["▁", "a", "b", "c", "ab", "bc", "▁a"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    write_tiny_checkpoint(tmp_path / "source", extra_tokens=[f"extra{index}" for index in range(len(pieces))])
    keys = {
        "tokenizer__ggml__model": "llama",
        "tokenizer__ggml__tokens": tokens,
        "tokenizer__ggml__token_type": [2, 3, 3, *[6] * 256, *[1] * len(pieces)],
        "tokenizer__ggml__scores": [0.0] * 263 + [-2.0, -1.0, -3.0],
        "tokenizer__ggml__bos_token_id": 1,
        "tokenizer__chat_template": "{{ messages[0].content }}",
    }
    prompter = Prompter((await add(service, write_gguf(tmp_path / "spm.gguf", tmp_path / "source", **keys))).path)

    ids = prompter.encode([Message("user", "abc é")])

    assert [tokens[at] for at in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]


def with_type(data, number):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + struct.pack("<I", number) + data[at + 4 :]


DAMAGE = {
    "is cut short: it has": lambda data: data[:-100],
    "ends inside its header": lambda data: data[:900],
    "only 0 bytes": lambda data: b"",
    "a web page": lambda data: b"<!doctype html><title>tiny.gguf</title>",
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "not a GGUF file": lambda data: b"PK" + data,
    "version 1 of GGUF": lambda data: data[:4] + struct.pack("<I", 1) + data[8:],
    "big-endian": lambda data: data[:4] + struct.pack(">I", 3) + data[8:],
    "claims 1,099,511,627,776 tensors": lambda data: data[:8] + struct.pack("<Q", 2**40) + data[16:],
    "type IQ2_XXS.*Q4_K_M": lambda data: with_type(data, 16),
    "lacks the tensor": lambda data: data.replace(b"blk.1.ffn_up.", b"blk.1.ffn_pu."),
}
UNSUPPORTED = {
    "architecture is mamba2": {"architecture": "mamba2"},
    "only a model's vision tower": {"architecture": "clip"},
    "a LoRA adapter": {"general__type": "adapter"},
    "splitting words is unheard-of": {"tokenizer__ggml__pre": "unheard-of"},
}


@pytest.mark.parametrize("cause", [*DAMAGE, *UNSUPPORTED])
async def test_a_bad_file_is_refused_by_name_before_any_work(service, checkpoint, file, tmp_path, cause):
    bad, steps = tmp_path / "bad.gguf", []
    if cause in DAMAGE:
        bad.write_bytes(DAMAGE[cause](file.read_bytes()))
    else:
        write_gguf(bad, checkpoint, **UNSUPPORTED[cause])

    with pytest.raises(UserError, match=cause) as refusal:
        await service.add(bad, "cpu", steps.append)

    assert "bad.gguf" in str(refusal.value) and not service.library.models()
    assert not [step for step in steps if step.done]


_NUMBERS = st.sampled_from([0, 1, 9, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
_PACKED = st.builds(lambda number, size: struct.pack("<Q", number)[:size], _NUMBERS, st.sampled_from([4, 8]))
_PATCHES = st.binary(min_size=1, max_size=4) | _PACKED


@given(st.data())
def test_a_damaged_header_gives_an_error_or_a_plan_and_takes_little_memory(file, draws):
    data = bytearray(file.read_bytes())
    end = min(tensor.offset for tensor in read_file_header(file).tensors.values())
    places = st.integers(0, 600) | st.integers(end - 1500, end - 9)  # around the vocabulary
    for at, patch in draws.draw(st.lists(st.tuples(places, _PATCHES), min_size=1, max_size=3)):
        data[at : at + len(patch)] = patch
    stream = io.BytesIO(data)

    tracemalloc.start()
    try:
        with contextlib.suppress(UserError):
            plan_conversion(gguf_source([read_header(stream, len(data), str(file))], []), "cpu", None)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data) + 2**20
    finally:
        tracemalloc.stop()
