"""The backend `direct` on the real DirectML."""

import json
import os

import pytest

from engine.inference.plan import Choice
from engine.lab.spot_check import SpotCheck
from tests.support import case, on
from tests.support.walk import MOVES, walk
from tests.wine.machine import DISCRETE, INTEGRATED


@pytest.mark.timeout(600)
def test_random_moves_match_the_cpu_and_compile_and_allocate_nothing(checkpoint):
    seen = walk(checkpoint, "gpu:0", 200 if os.environ.get("DMLCHAT_TEST_SLOW") else 100)

    assert seen["logit_error"] < 0.08 and seen["token_error"] < 0.08 and seen["tokens"] > 250
    assert seen["most_read_again"] < seen["alignment"] <= 512 and set(seen["moves"]) == set(MOVES)
    assert seen["at_first"]["compiles"] and seen["at_first"]["buffers"] and seen["later"] == {}
    assert seen["late_growth_bytes"] < 8 * 2**20


async def test_each_gpu_of_a_laptop_is_the_one_seen_with_its_debug_layers(laptop, service, model, monkeypatch):
    laptop.install([DISCRETE, INTEGRATED])  # which plain ONNX Runtime numbers the other way round
    monkeypatch.setenv("RIG_D3D12_LAYER", "installed")
    service.host.options.capture = True

    outcomes = [
        await service.ask(on("direct", case(model, device=f"gpu:{n}", max_tokens=2, context=32))) for n in (0, 1)
    ]

    assert [(each.error, each.device.name, each.device.verified) for each in outcomes] == [
        (None, DISCRETE.name, True),
        (None, INTEGRATED.name, True),
    ]
    states = {layer.source: layer.state for layer in outcomes[0].layers}
    assert states["d3d12-layer"].startswith("on") and states["dml-layer"] == "not available"
    assert list(outcomes[0].nodes) == ["DmlExecutionProvider"]


async def test_auto_begins_on_genai_which_obeys_a_schema_and_the_check_finds_both_right(service, model):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    first = await service.ask(on("auto", case(model, device="gpu:0", json_schema=schema, max_tokens=20, context=64)))
    check = SpotCheck(service.library, service.devices, Choice(model, "gpu:0", backend="auto"))

    await check.run("genai", service.host.unload)

    assert (first.backend, [type(each) for each in json.loads(first.text)]) == ("genai", [bool, bool])
    assert [check.pairing.comparison(name).status for name in ("genai", "direct")] == ["ok", "ok"]
    assert "times as fast" in check.pairing.pick().reason
