"""Finding a model: the catalog, and searching and pulling GGUF files on a hub on this machine."""

import sys

import pytest

from engine.base.errors import UserError
from engine.models import catalog
from engine.models.abilities import abilities_of
from engine.models.hub import parse_address
from engine.models.hub_token import save_token, saved_token
from engine.models.names import STARTER
from engine.models.search import judge_files, search_hub
from engine.models.tiny import write_tiny_checkpoint
from engine.providers.devices import Device
from tests.reference.encoders import write_encoder
from tests.support import case, dmlchat_json, on
from tests.support.gguf_files import write_gguf

REPOSITORY, GB = "maker/Tiny-GGUF", 2**30


def quiet(_):
    pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("published"), tmp_path_factory.mktemp("large") / "source"
    write_tiny_checkpoint(source, intermediate_size=8192)  # megabytes, so that a header is a small part
    write_gguf(folder / "Tiny-Q4_0.gguf", source, ["Q4_0"])
    write_gguf(folder / "Tiny-Q8_0.gguf", source, ["Q8_0"], split=12)
    write_gguf(folder / "Tiny-F16.gguf", source, architecture="mamba2")
    return folder


@pytest.fixture
def published(hub, files, checkpoint):
    hub.publish(REPOSITORY, files)
    hub.publish("maker/Tiny", checkpoint)
    return hub


def test_a_search_judges_each_file_from_its_header_alone(published, files):
    (result,) = dmlchat_json("models", "search", "tiny", "--device", "cpu")["results"]

    assert result["address"] == REPOSITORY
    assert [(file["quantisation"], file["runs"], file["fits"]) for file in result["files"]] == [
        ("Q4_0", True, True),
        ("Q8_0", True, True),
        ("F16", False, None),
    ]
    assert "mamba2" in result["files"][-1]["why_not"]
    assert published.sent_bytes < sum(path.stat().st_size for path in files.iterdir()) / 20


async def test_the_estimate_from_a_header_is_the_checks_after_the_download(published, service):
    judged = judge_files(REPOSITORY, "cpu", 512, 1, quiet)[0]

    model = await service.pull(judged.address, "cpu", quiet)

    checked = (await service.check(model.name, "cpu", 512, quiet)).estimate.total_bytes
    assert judged.fits is False and judged.needs_bytes == pytest.approx(checked, rel=0.01)


@pytest.mark.parametrize(
    ("address", "name"),
    [
        (REPOSITORY, "Tiny-Q4_0"),
        (f"{REPOSITORY}:q8_0", "Tiny-Q8_0"),
        (f"hf.co/{REPOSITORY}:Q4_0", "Tiny-Q4_0"),
        (f"https://huggingface.co/{REPOSITORY}/blob/main/Tiny-Q8_0-00002-of-00002.gguf", "Tiny-Q8_0"),
        (f"https://huggingface.co/{REPOSITORY}/resolve/main/Tiny-Q4_0.gguf?download=true", "Tiny-Q4_0"),
    ],
)
async def test_each_form_of_address_pulls_one_quantisation(published, service, address, name):
    model = await service.pull(address, "cpu", quiet)

    assert model.name == name and {path.name[: len(name)] for path in model.checkpoint.glob("*.gguf")} == {name}
    assert (await service.ask(on("direct", case(name)))).status == "ok"


@pytest.mark.parametrize(("tag", "cause"), [("Q6_K", "one of: Q4_0, Q8_0, F16"), ("F16", "architecture is mamba2")])
async def test_a_pull_that_cannot_work_ends_before_the_download(published, service, tag, cause):
    with pytest.raises(UserError, match=cause):
        await service.pull(f"{REPOSITORY}:{tag}", "cpu", quiet)

    assert published.sent_bytes < 500_000


def test_an_importance_matrix_is_no_model_but_a_model_may_be_named_after_one(hub, checkpoint, tmp_path):
    write_gguf(tmp_path / "files" / "Tiny-Q4_0-imatrix.gguf", checkpoint, ["Q4_0"])
    (tmp_path / "files" / "Tiny-imatrix.gguf").write_bytes(b"GGUF")
    hub.publish(REPOSITORY, tmp_path / "files")

    assert [file.name for file in judge_files(REPOSITORY, "cpu", None, None, quiet)] == ["Tiny-Q4_0-imatrix.gguf"]


async def test_a_pull_brings_the_projector_along(hub, service, family_files):
    hub.publish("maker/seer-GGUF", family_files / "smolvlm" / "gguf")

    model = await service.pull("maker/seer-GGUF", "cpu", quiet)

    assert abilities_of(model.path) == ["vision"]


def test_the_saved_token_is_sent_kept_private_and_can_be_deleted(published, home):
    save_token(" hf_0123456789 ")
    search_hub("tiny", 5, quiet)
    assert sys.platform == "win32" or (home / "hub-token.json").stat().st_mode & 0o077 == 0
    save_token("")
    search_hub("tiny", 5, quiet)

    assert published.tokens == ["Bearer hf_0123456789", None] and saved_token() is None
    with pytest.raises(UserError, match="not an access token"):
        save_token("hf_0123 4567\r\nHost: elsewhere")


def test_a_search_that_finds_nothing_or_gets_no_list_says_so(published):
    assert search_hub("nothing like it", 5, quiet) == []
    with pytest.raises(UserError, match="at most 200"):
        search_hub("x" * 201, 5, quiet)
    published.answers["/api/models?"] = b"<html>Sign in to this network</html>"

    with pytest.raises(UserError):
        search_hub("tiny", 5, quiet)


@pytest.mark.parametrize("kind", ["discrete", "integrated"])
def test_the_recommendation_fits_is_fast_enough_and_grows_with_the_memory(kind):
    gpu = Device(id="gpu:0", name="A GPU", provider="dml", kind=kind, key="gpu", memory_bytes=0)

    best = [catalog.recommended(gpu, size * GB) for size in (2, 4, 8, 16, 64)]

    assert all(offer.fits and offer.is_fast_enough and not offer.is_older for offer in best)
    assert (needs := [offer.needs_bytes for offer in best]) == sorted(needs) and needs[0] < needs[-1]
    assert any(not offer.is_fast_enough for offer in catalog.offers(gpu, None, 64 * GB)) == (kind == "integrated")
    assert catalog.recommended(gpu, None) is None


async def test_the_catalog_fits_by_device_and_context_and_keeps_the_released_names(service):
    gpu, cpu = (
        Device(id="gpu:0", name="A GPU", provider="dml", kind="discrete", key="gpu", memory_bytes=0),
        service.device("cpu"),
    )

    def fits(device, context):
        return {offer.name: offer.fits for offer in catalog.offers(device, context, 6 * GB)}

    assert (fits(gpu, 4096)["Phi-3 mini 128k"], fits(gpu, 131072)["Phi-3 mini 128k"]) == (True, False)
    assert fits(gpu, 131072)["Phi-3 mini 4k"]
    assert {"Phi-3.5 mini", "gpt-oss 20B"} <= fits(cpu, 4096).keys() - fits(gpu, 4096).keys()
    assert all(parse_address(offer.address) for device in (cpu, gpu) for offer in catalog.offers(device, None, None))


async def test_a_stronger_model_is_offered_only_to_a_user_who_has_just_the_starter(
    hub, service, checkpoint, tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalog.usage, "inference_threads", lambda: 8)  # the choice follows the processor's speed
    hub.publish(STARTER, checkpoint)
    cpu, library = service.device("cpu"), [await service.pull(STARTER, "cpu", quiet)]

    assert catalog.step_up(cpu, 16 * GB, library).needs_bytes > GB
    embedder = await service.add(write_encoder(tmp_path / "embedder"), "cpu", quiet)
    assert catalog.step_up(cpu, 16 * GB, [*library, embedder])
    assert catalog.step_up(cpu, GB // 2, library) is None
    assert catalog.step_up(cpu, 16 * GB, [*library, await service.add(tiny, "cpu", quiet)]) is None
