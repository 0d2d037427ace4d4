import os

import psutil
import pytest
from hypothesis import HealthCheck, settings

from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint
from engine.service import Service
from tests.support import Events, is_gone
from tests.support.chats import stored
from tests.support.hub import Hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test has its own data folder, and reaches no hub but the one it starts."""
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("DMLCHAT_WEBGPU", "0")  # or else "auto" would mean the tester's own GPU
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in "HF_TOKEN", "HF_HUB_OFFLINE", "DMLCHAT_HANG_SECONDS":
        monkeypatch.delenv(name, raising=False)
    with Hub() as closed:
        monkeypatch.setenv("HF_ENDPOINT", closed.url)
    yield tmp_path / "home"
    if os.name == "posix":
        _, stray = psutil.wait_procs([p for p in psutil.Process().children() if not is_gone(p.pid)], timeout=5)
        assert not stray


@pytest.fixture
def hub(home, monkeypatch):
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / "tiny"
    write_tiny_checkpoint(folder, max_position_embeddings=131072)
    return folder


@pytest.fixture(scope="session")
def tiny(checkpoint, tmp_path_factory):
    """A GenAI folder for the CPU. It never ends a reply by itself, and claims a context of 128k."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    convert(checkpoint, folder, "cpu", "fp32")
    return folder


@pytest.fixture
def events():
    return Events()


@pytest.fixture
async def service(events):
    async with Service(events.append) as running:
        yield running


@pytest.fixture
def job(service):
    with service.lab_job(lambda _: None) as made:
        yield made


@pytest.fixture
def history(home):
    with stored() as opened:
        yield opened
