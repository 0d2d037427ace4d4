"""Real models against what transformers says. They have to be downloaded, so this runs only when asked for."""

import itertools
import json
import os

import numpy as np
import pytest

from engine.case import Image, Message
from engine.chats.tools.servers import Servers
from engine.events import ModelLoaded
from engine.prompt.prompter import Prompter
from tests.support import SHARED, case, dmlchat_json, needs_shared, on
from tests.support.models import cpu_generator, edit_json
from tests.support.server import DIALECTS, WEATHER, Talk, serving
from tests.support.tools import SERVER

pytestmark = [
    needs_shared,
    pytest.mark.skipif(not os.environ.get("DMLCHAT_TEST_DOWNLOADS"), reason="set DMLCHAT_TEST_DOWNLOADS=1 to run it"),
]
slow = pytest.mark.skipif(not os.environ.get("DMLCHAT_TEST_SLOW"), reason="set DMLCHAT_TEST_SLOW=1")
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


def pulled(repository, home):
    options = {"env": _ENVIRONMENT | {"DMLCHAT_HOME": str(home)}}
    return (
        home / dmlchat_json("models", "pull", repository, "--precision", "fp32", "--device", "cpu", **options)["path"]
    )


async def agrees(service, folder, messages, reference, **options):
    """Return the Outcome, which has the reference's every token."""
    count = len(reference["ids"]) + reference["ended"]
    outcome = await service.ask(
        on("direct", case(folder, messages, temperature=0, logprobs=0, max_tokens=count, **options))
    )
    assert outcome.prompt_tokens == len(reference["prompt_ids"])
    assert [token.id for token in outcome.logprobs] == reference["ids"]
    return outcome


@slow
@pytest.mark.timeout(600)
async def test_granite_gives_every_token_and_calls_its_tools(service, home):
    folder = pulled("ibm-granite/granite-4.0-350m", home)

    for reference in json.loads((SHARED / "reference" / "granite.json").read_bytes()):
        messages = [Message(**message) for message in reference["messages"]]
        outcome = await agrees(service, folder, messages, reference, tools=reference["tools"])

        calls = [{"name": call.name, "arguments": call.arguments} for call in outcome.tool_calls]
        assert calls == reference.get("tool_calls", [])


@slow
@pytest.mark.timeout(600)
async def test_smolvlm_gives_every_token(service, home):
    folder = pulled("HuggingFaceTB/SmolVLM-256M-Instruct", home)

    for reference in json.loads((SHARED / "reference" / "smolvlm.json").read_bytes()):
        edge = reference["processor"].get("size", {}).get("longest_edge")  # each was made with settings of its own
        edit_json(folder / "dmlchat.json", lambda traits, edge=edge: traits["images"].update(longest_edge=edge))
        image = Image(reference["image"], (SHARED / "reference" / reference["image"]).read_bytes())
        question = Message("user", reference["messages"][0]["content"][1]["text"], images=(image,))

        await agrees(service, folder, [question], reference)


async def test_minilm_gives_the_reference_vectors(service, home):
    options = {"env": _ENVIRONMENT | {"DMLCHAT_HOME": str(home)}}
    dmlchat_json("models", "pull", "sentence-transformers/all-MiniLM-L6-v2", "--device", "cpu", **options)
    references = json.loads((SHARED / "reference" / "minilm.json").read_bytes())

    async with serving(service) as clients:
        reply = await clients.ollama.embed("all-MiniLM-L6-v2", [each["text"] for each in references])

    assert abs(np.array(reply.embeddings) - [each["embedding"] for each in references]).max() < 0.001


@slow
@pytest.mark.timeout(600)
async def test_granite_completes_a_tool_exchange_in_each_dialect(service, home):
    pulled("ibm-granite/granite-4.0-350m", home)

    async with serving(service) as clients:
        for dialect, streams in itertools.product(DIALECTS, (False, True)):
            talk = Talk(clients, dialect, "granite-4.0-350m", streams, [WEATHER])

            called = await talk.say("What is the weather in Paris?")
            answered = await talk.give_results('{"temperature": 17, "sky": "rain"}')

            assert (called.text, called.calls) == ("", [("get_weather", {"city": "Paris"})])
            assert "17" in answered.text and not answered.calls


@slow
@pytest.mark.timeout(600)
def test_granite_calls_a_tool_of_an_mcp_server_and_answers_from_its_result(home):
    pulled("ibm-granite/granite-4.0-350m", home)
    Servers(home).add(SERVER)

    outcome = dmlchat_json("ask", "Add 48213 and 37959.", "--tools", "kit", "--allow-tools", "--temperature", 0)

    assert [(call["name"], call["arguments"]) for call in outcome["tool_calls"]] == [("add", {"a": 48213, "b": 37959})]
    assert "86172" in outcome["answer"].replace(",", "")
