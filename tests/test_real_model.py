"""SmolLM2-135M-Instruct against what transformers says. It downloads 260 MB, so it runs only when asked for."""

import json
import os

import pytest

from engine.case import Message
from engine.events import ModelLoaded
from engine.prompt.prompter import Prompter
from tests.support import SHARED, case, dmlchat_json, needs_shared
from tests.support.models import cpu_generator

pytestmark = [
    needs_shared,
    pytest.mark.skipif(not os.environ.get("DMLCHAT_TEST_DOWNLOADS"), reason="set DMLCHAT_TEST_DOWNLOADS=1 to run it"),
]
_ENVIRONMENT = dict(os.environ)  # before the tests hide the real hub


def references(adapter):
    return [r for r in json.loads((SHARED / "adapters" / "reference.json").read_bytes()) if r["adapter"] == adapter]


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """The folder of each precision."""
    home = tmp_path_factory.mktemp("real")
    options = {"env": _ENVIRONMENT | {"DMLCHAT_HOME": str(home)}}
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    exact = dmlchat_json("models", "pull", repository, "--precision", "fp32", "--device", "cpu", **options)
    source = home / "models" / exact["name"] / "source"
    default = dmlchat_json("models", "add", source, "--device", "cpu", **options)
    return {"fp32": home / exact["path"], "default": home / default["path"]}


async def test_fp32_gives_the_reference_text(service, smol):
    for reference in references(None):
        outcome = await service.ask(case(smol["fp32"], reference["prompt"], temperature=0, max_tokens=24))

        assert outcome.text == reference["text"]


async def test_the_shout_adapter_gives_pefts_text_and_none_gives_the_base_text_again(service, events, smol):
    await service.add_adapter(str(SHARED / "adapters" / "shout"), str(smol["fp32"]), lambda _: None)

    for shouted, plain in zip(references("shout"), references(None), strict=True):
        for reference in shouted, plain:
            question = case(smol["fp32"], reference["prompt"], adapter=reference["adapter"], max_tokens=24)

            assert (await service.ask(question)).text == reference["text"]
    assert len(events.of(ModelLoaded)) == 1


def test_the_default_precision_agrees_on_95_percent_of_next_tokens(smol):
    prompter, agreed = Prompter(smol["default"]), []
    for reference in references(None):
        tokens = prompter.encode([Message("user", reference["prompt"])]) + reference["ids"][:-1]
        generator = cpu_generator(smol["default"], tokens)
        predicted = generator.get_output("logits")[0, -len(reference["ids"]) :].argmax(-1)
        agreed += list(predicted == reference["ids"])

    print(f"agreement: {sum(agreed)} of {len(agreed)}")
    assert sum(agreed) / len(agreed) >= 0.95
