import errno
import shutil
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest

from engine.base import retrying
from engine.base.errors import UsageError, UserError
from engine.models.folder import sha256
from engine.models.hub import Address, parse_address
from engine.models.library import Library
from engine.models.pull import pull_model
from tests.support import command, dmlchat
from tests.support.hub import COMMIT
from tests.support.models import edit_json


@pytest.fixture
def library(home, hub, checkpoint):
    hub.publish("acme/tiny", checkpoint)
    return Library(home / "models")


@pytest.fixture
def clock(monkeypatch):
    """The pauses between tries take no time, and this counts them."""
    clock = SimpleNamespace(now=0.0, time=time.time)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + max(seconds, 0.01))
    monkeypatch.setattr(retrying, "time", clock)
    return clock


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
    assert all(name.startswith(variant) or name.endswith("genai_config.json") for name, _ in hub.downloads)


@pytest.mark.parametrize("is_pulled", [True, False])
def test_a_variant_is_picked_by_the_provider_that_its_config_names(library, hub, tiny, tmp_path, is_pulled):
    for subfolder, provider in ("gpu/webgpu-int4", "webgpu"), ("gpu/a-int4", "cuda"), ("gpu/z-int4", "DML"):
        folder = shutil.copytree(tiny, tmp_path / "clone" / subfolder)
        options = {"provider_options": [{provider: {}}]}
        edit_json(folder / "genai_config.json", lambda c, o=options: c["model"]["decoder"].update(session_options=o))
        hub.publish("acme/ready", folder, subfolder)
    hub.page_size = 4

    model = (
        get(library, "acme/ready", "dml") if is_pulled else library.add(tmp_path / "clone", None, None, "dml", print)
    )

    assert model.name.endswith("z-int4")


def test_a_busy_hub_is_tried_for_a_minute_and_its_retry_after_is_honoured(library, hub, clock):
    hub.passing_refusals = [("/tree/", 429, {"Retry-After": "90"}), *[("safetensors", 503, {})] * 10]

    assert get(library).name == "tiny"

    assert 90 + 50 < clock.now < 90 + 65


def test_a_download_outlasts_a_change_of_network(library, hub, clock, monkeypatch):
    connect, hub.drop_after_bytes = socket.create_connection, 600_000

    def connect_unless_offline(*arguments, **options):
        if starts_of_weights(hub) and clock.now < 45:
            raise OSError(errno.ENETUNREACH, "Network is unreachable")
        return connect(*arguments, **options)

    monkeypatch.setattr(socket, "create_connection", connect_unless_offline)

    assert get(library).name == "tiny" and clock.now > 45 and starts_of_weights(hub)[:2] == [0, 600_000]


def test_a_server_that_cannot_resume_and_keeps_dropping_is_given_up(library, hub, clock):
    hub.ignores_range, hub.drop_after_bytes = True, 600_000

    with pytest.raises(UserError, match="cannot resume"):
        get(library)


@pytest.mark.parametrize("body", [b"[]", b"{}", b"null", b'{"sha": 5}', b"[5]", b'[{"type": "file"}]', b"\xff"])
@pytest.mark.parametrize("request_", ["/api/models/", "/tree/"])
def test_json_of_another_shape_is_named(library, hub, request_, body):
    hub.answers[request_] = body

    with pytest.raises(UserError, match=r"did not answer like a model hub|has no files"):
        get(library)


def test_a_listing_that_never_comes_times_out(library, hub, monkeypatch):
    monkeypatch.setattr("engine.models.hub.LISTING_TIMEOUT_S", 0.5)
    monkeypatch.setattr(retrying, "PATIENCE_S", 0)
    hub.answers["/tree/"] = None

    with pytest.raises(UserError, match="timed out"):
        get(library)


def test_a_stale_token_is_named_and_left_out(library, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_stale")
    hub.refused_token = "hf_stale"

    done = dmlchat("models", "pull", "acme/tiny", "--device", "cpu")

    assert done.returncode == 0 and "refused your access token" in done.stderr
    with pytest.raises(UserError, match="refused your access token"):
        get(library, "acme/private")


def test_a_socks_proxy_is_supported_and_an_unknown_kind_is_named(library, hub, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", hub.url.replace("http", "socks5"))  # NO_PROXY exempts the hub itself
    assert get(library).name == "tiny"

    monkeypatch.setenv("ALL_PROXY", hub.url.replace("http://", "socks4://me:secret@"))
    with pytest.raises(UserError, match=r"^The proxy in [^@]*socks5://[^@]*$"):
        get(library)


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
def test_each_refusal_has_its_own_message(library, hub, refusal, words, clock):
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


@pytest.mark.parametrize("text", ["", "a", "a/../b", "a/b/..", "C:\\models\\x", "https://[hf.co/a/b"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(UsageError):
        parse_address(text)


def test_with_the_usual_hub_and_the_offline_switch_nothing_is_asked(monkeypatch):
    monkeypatch.delenv("HF_ENDPOINT")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    assert "HF_HUB_OFFLINE is set" in dmlchat("models", "pull", "acme/tiny").stderr
