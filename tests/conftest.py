import gc
import os
import sys
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, settings
from safetensors.numpy import load_file, save_file

from engine.case import Outcome
from engine.models.convert import convert
from engine.models.tiny import END_TOKEN, write_tiny_checkpoint
from engine.service import Service
from tests.reference import families
from tests.support import ROOT, Events, is_gone
from tests.support.chats import stored
from tests.support.hub import Hub

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """If the tests fill every core, each process keeps to one. The runtime's threads would spin against each other."""
    if hasattr(os, "sched_getaffinity") and (name := os.environ.get("PYTEST_XDIST_WORKER")):
        cores = sorted(os.sched_getaffinity(0))
        if len(cores) == int(os.environ["PYTEST_XDIST_WORKER_COUNT"]):
            os.sched_setaffinity(0, {cores[int(name.removeprefix("gw")) % len(cores)]})


def pytest_collection_finish():
    gc.freeze()  # or else each collection of garbage would go through every library that any test imports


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


@pytest.fixture(autouse=True)
def outcomes_are_final(monkeypatch):
    """Programs may change an Outcome, as the first release let them. Our own code must never do so."""

    def assign(outcome, name, value):
        caller = Path(sys._getframe(1).f_code.co_filename)
        assert not caller.is_relative_to(ROOT / "engine") and not caller.is_relative_to(ROOT / "ui"), name
        msgspec.structs.force_setattr(outcome, name, value)

    monkeypatch.setattr(Outcome, "__setattr__", assign, raising=False)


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


@pytest.fixture(scope="session")
def quantised(tmp_path_factory):
    """A GenAI folder whose arithmetic magnifies any difference in rounding. It seldom ends a reply by itself."""
    folder, source = (tmp_path_factory.mktemp("reuse") / name for name in ("model", "source"))
    write_tiny_checkpoint(source, max_position_embeddings=131072)
    weights = load_file(source / "model.safetensors")
    head = weights["lm_head.weight"]
    head += np.random.default_rng(0).normal(0, 0.1, head.shape)  # near ties would be sorted by their last bit
    head[END_TOKEN] = 0
    save_file(weights, source / "model.safetensors")
    convert(source, folder, "cpu", "int8")
    return folder


@pytest.fixture(scope="session")
def family_files(tmp_path_factory):
    """The folder that has a tiny model of each family: see tests.reference.families."""
    return families.unpack(tmp_path_factory.mktemp("families"))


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
