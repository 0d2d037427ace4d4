import pytest

from tests.support import dmlchat_json
from tests.wine.machine import DISCRETE, long_test

pytestmark = pytest.mark.timeout(400)


def test_a_gpu_that_leaks_fails_those_rows_and_no_other(laptop, monkeypatch):
    laptop.install([DISCRETE])
    monkeypatch.setenv("RIG_LEAK", "60")
    monkeypatch.setenv("RIG_D3D12_LAYER", "1")

    checks = dmlchat_json("doctor", "--full", status=1, timeout=400)["checks"]

    assert [(each["section"], each["name"]) for each in checks if each["status"] == "failed"] == [
        ("gpu:0: Test Discrete (DirectML, Direct)", "Leaks"),
        ("gpu:0: Test Discrete (DirectML, GenAI)", "Leaks"),
    ]
    passed = {each["name"] for each in checks if each["status"] == "passed" and "DirectML" in each["section"]}
    assert {"The result", "LoRA switching", "DirectML's error trail", "Direct3D 12 debug layer", "DRED"} <= passed
    assert "DirectML debug layer" not in passed


@long_test
def test_it_passes_with_every_provider(monkeypatch):
    """Wine's video memory is the whole computer's, so run nothing beside this."""
    monkeypatch.delenv("DMLCHAT_WEBGPU")

    checks = dmlchat_json("doctor", "--full", timeout=400)["checks"]

    assert [each["status"] for each in checks if each["name"] == "The result"] == ["passed"] * 6
