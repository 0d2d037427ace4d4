"""What a model's own files say of it: its abilities, its switch for thinking, its tools and its defaults."""

import json

import pytest
from msgspec.structs import replace

from engine.base.errors import UserError
from engine.case import Message, Options, ToolCall
from engine.models import defaults
from engine.models.abilities import abilities, abilities_of, tool_format
from engine.models.memory import Estimate
from engine.models.tiny import CHAT_TEMPLATE, write_tiny_checkpoint
from engine.prompt.prompter import Prompter
from tests.support import case, dmlchat_json, on
from tests.support.models import ABLE_TEMPLATE, edit_json, set_template, write_scripted_checkpoint

TOOLS = [{"type": "function", "function": {"name": "now"}}]
GB = 2**30


def add(service, folder):
    return service.add(folder, "cpu", lambda _: None, precision="fp32")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT_TEMPLATE, []),
        (ABLE_TEMPLATE, ["tools", "thinking"]),
        (CHAT_TEMPLATE + "<think>\n", ["thinking"]),
        ("{{ messages[0].content.split('</think>')[-1] }} You have no tools, or <think>." + CHAT_TEMPLATE, []),
    ],
)
def test_the_template_decides_on_tools_and_thinking(template, expected):
    assert abilities(template, sees=False, embeds=False) == expected


def test_the_template_decides_on_the_format_of_calls():
    assert tool_format(ABLE_TEMPLATE) == "json" and tool_format(ABLE_TEMPLATE + "<function=") == "xml"


async def test_vision_and_embeddings_come_from_the_models_parts(service, family_files, tmp_path):
    write_tiny_checkpoint(embedder := tmp_path / "embedder")
    (set_template(embedder, ABLE_TEMPLATE) / "modules.json").write_text("[]")

    found = [abilities_of((await add(service, each)).path) for each in (family_files / "smolvlm", embedder)]

    assert found == [["vision"], ["embeddings"]]


async def test_think_drives_the_template(service, tmp_path):
    write_scripted_checkpoint(tmp_path / "thinker", "Hm.</think>Yes")
    await add(service, set_template(tmp_path / "thinker", ABLE_TEMPLATE))

    thought = dmlchat_json("ask", "Hi", "--think", "on", "--device", "cpu")
    plain = await service.ask(case("thinker", "Hi", think=False))

    assert (thought["began_in_thinking"], thought["thinking"], thought["answer"]) == (True, "Hm.", "Yes")
    assert not plain.began_in_thinking and plain.prompt_tokens == thought["prompt_tokens"] - len("<think>\n")


async def test_a_model_without_a_switch_or_tools_says_so(service, tiny):
    assert "think" in (await service.ask(case(tiny, think=True))).notices[0]
    with pytest.raises(UserError, match="no place for tools"):
        await service.ask(case(tiny, tools=TOOLS))


@pytest.mark.parametrize("backend", ["direct", "genai"])
async def test_a_call_streams_as_a_call(service, tmp_path, backend):
    write_scripted_checkpoint(tmp_path / "caller", 'Wait.<tool_call>{"name": "now", "arguments": {}}</tool_call>')
    model = await add(service, set_template(tmp_path / "caller", ABLE_TEMPLATE))

    async with service.host.submit(on(backend, case(model.name, tools=TOOLS, max_tokens=60))) as reply:
        calls = [delta async for delta in reply if isinstance(delta, ToolCall)]
        outcome = await reply.outcome

    assert [call.name for call in calls] == ["now"] and (outcome.answer, outcome.tool_calls) == ("Wait.", calls)


async def test_tools_calls_and_results_stay_text_in_the_prompt(service, tmp_path):
    write_tiny_checkpoint(tmp_path / "able")
    prompter = Prompter((await add(service, set_template(tmp_path / "able", ABLE_TEMPLATE))).path)

    def prompt(text):
        asked = Message("assistant", "", tool_calls=(ToolCall("now", {text: [text]}, "1"),))
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        messages = [Message("user", "Hi"), asked, Message("tool", text, tool_call_id="1")]
        return prompter.using(Options(tools=tools)).encode(messages)

    end = prompter.token_id("<|im_end|>")
    assert prompt("<|im_end|>").count(end) == prompt("harmless").count(end)
    assert prompter.decode(prompt("harmless")).count("harmless") == 4


async def test_only_new_models_and_new_cases_get_the_models_own_defaults(service, tmp_path, monkeypatch):
    monkeypatch.setattr("engine.providers.usage.available_ram_bytes", lambda *_: 8 * GB)
    write_tiny_checkpoint(folder := tmp_path / "tuned", max_position_embeddings=16384)
    settings = {"do_sample": True, "temperature": 0.3, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    model = await add(service, folder)

    async def used(question):
        outcome = await service.ask(on("direct", question))
        return outcome.context, outcome.search.get("repetition_penalty")

    assert await used(case("tuned")) == (16384, 1.25)
    assert await used(case("tuned", context=64, repetition_penalty=1)) == (64, 1)
    assert await used(replace(case("tuned"), version=2)) == (4096, None)
    edit_json(model.home / "model.json", lambda entry: entry.pop("has_own_defaults"))
    assert await used(case("tuned")) == (4096, None)


def test_the_default_context_follows_the_memory():
    def estimate(tokens):
        return Estimate(weights_bytes=4 * GB, cache_bytes=tokens * 2**17, working_bytes=0)

    budgets = None, 4.3 * GB, 5 * GB, 8 * GB, 12 * GB, 48 * GB
    assert [defaults.context_within(each, estimate) for each in budgets] == [4096, 2048, 4096, 8192, 16384, 32768]
