import shutil
import subprocess
import time
from types import SimpleNamespace

import pytest

from engine.base.errors import UsageError, UserError
from engine.models.folder import sha256
from engine.models.hub import Address, parse_address
from engine.models.library import Library
from engine.models.pull import pull_model
from tests.support import command
from tests.support.hub import COMMIT


@pytest.fixture
def library(home, hub, checkpoint):
    hub.publish("acme/tiny", checkpoint)
    return Library(home / "models")


def get(library, address="acme/tiny", provider="cpu", report=lambda _: None):
    return pull_model(library, address, None, None, provider, report)


def starts_of_weights(hub):
    return [start for name, start in hub.downloads if name == "model.safetensors"]


def test_a_checkpoint_is_downloaded_with_progress_and_converted(library, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    progress = []

    model = get(library, report=progress.append)

    assert (model.name, model.entry.source, model.entry.revision) == ("tiny", "acme/tiny", COMMIT)
    assert (model.path / "model.onnx").exists()
    last = [step for step in progress if step.unit == "bytes"][-1]
    assert last.done == last.total > 1_000_000
    assert set(hub.tokens) == {"Bearer hf_secret"}


@pytest.mark.parametrize(("provider", "variant"), [("dml", "directml/int4"), ("cpu", "cpu_and_mobile/cpu-int4")])
def test_only_the_variant_for_the_device_is_fetched(library, hub, tiny, provider, variant):
    for subfolder in "cuda/cuda-gpu-int4", "cpu_and_mobile/cpu-int4", "directml/int4":
        hub.publish("acme/ready", tiny, subfolder)

    model = get(library, "acme/ready", provider)

    assert model.entry.source == f"acme/ready/{variant}"
    assert all(name.startswith(variant) for name, _ in hub.downloads)


def test_a_dropped_connection_is_resumed(library, hub):
    hub.drop_after_bytes = 600_000

    get(library)

    assert starts_of_weights(hub) == [0, 600_000, 1_200_000]


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_download_killed_half_way_resumes_and_passes_its_check(library, hub, checkpoint, ignores_range):
    half = hub.stall_after_bytes = (checkpoint / "model.safetensors").stat().st_size // 2
    with subprocess.Popen(command("models", "pull", "acme/tiny"), stderr=subprocess.DEVNULL) as app:
        while app.poll() is None and not any(p.stat().st_size == half for p in library.root.rglob("model.s*.part")):
            time.sleep(0.02)
        app.kill()
    assert library.models() == []
    hub.stall_after_bytes, hub.ignores_range = None, ignores_range

    model = get(library)

    assert starts_of_weights(hub) == [0, 0 if ignores_range else half]
    assert sha256(model.home / "source" / "model.safetensors") == sha256(checkpoint / "model.safetensors")


def test_a_corrupted_download_is_refused_and_the_next_try_works(library, hub):
    hub.corrupts = True
    with pytest.raises(UserError, match="arrived damaged"):
        get(library)
    assert library.models() == []

    hub.corrupts = False
    assert get(library).name == "tiny"


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "was not found"),
        ((429, {}), "limiting your requests"),
        ((500, {}), "error 500"),
        ((200, {}), "did not answer like a model hub"),
    ],
)
def test_each_refusal_has_its_own_message(library, hub, refusal, words):
    hub.refusal = refusal
    with pytest.raises(UserError, match=words):
        get(library)


def test_a_full_disk_and_an_unknown_architecture_are_refused_before_the_weights(library, hub, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="of disk space"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1_000_000))
        get(library)
    hub.repositories["acme/other"] = {**hub.repositories["acme/tiny"], "config.json": b'{"model_type": "mamba"}'}
    with pytest.raises(UserError, match=r"architecture is mamba.*builder -m acme/other"):
        get(library, "acme/other")

    assert starts_of_weights(hub) == []


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (" a/b ", Address("a/b")),
        ("a/b/c/d/", Address("a/b", "c/d")),
        ("https://huggingface.co/a/b?library=x", Address("a/b")),
        ("hf.co/a/b/tree/v2/c/d", Address("a/b", "c/d", "v2")),
        ("https://huggingface.co/a/b/blob/main/c/model.onnx", Address("a/b", "c", "main")),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize("text", ["", "a", "a/../b", "a/b/..", "C:\\models\\x"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(UsageError):
        parse_address(text)
