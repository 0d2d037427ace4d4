"""Thinking and tool calls, parsed as they stream in each model's format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.case import Options, ToolCall
from engine.prompt.reply_parts import AnswerDelta, ReplyParts, ThinkingDelta
from engine.prompt.tool_calls import SYNTAXES, marker_tokens

_PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": _PROPERTIES}}}]
ARGUMENTS = {"city": 'São "Paulo"', "days": 2, "zip": "101"}
_JSON = r'{"city": "São \"Paulo\"", "days": 2, "zip": "101"}'
_NAMED = f'{{"name": "weather", "arguments": {_JSON}}}'
CALLS = {
    "json": f"<tool_call>\n{_NAMED}\n</tool_call>",
    "json list": f"<|tool_call|>[{_NAMED}]<|/tool_call|>",
    "bare json": "<|python_tag|>" + _NAMED.replace("arguments", "parameters"),
    "xml": '<tool_call>\n<function=weather>\n<parameter=city>\nSão "Paulo"\n</parameter>\n<parameter=days>\n2\n'
    "</parameter>\n<parameter=zip>\n101\n</parameter>\n</function>\n</tool_call>",
    "python": """<|tool_call_start|>[weather(city='São "Paulo"', days=2, zip="101")]<|tool_call_end|>""",
    "gemma": '<|tool_call>call:weather{city:<|"|>São "Paulo"<|"|>,days:2,zip:<|"|>101<|"|>}<tool_call|>',
    "mistral": f"[TOOL_CALLS]weather[ARGS]{_JSON}",
}


def streamed(reply, form, step=1, tools=TOOLS):
    """Return the thinking, the answer and the calls, as the deltas add up to them."""
    parts, deltas = ReplyParts(False, form, Options(tools=tools)), []
    for end in range(0, len(reply) + 1, step):
        deltas += parts.advance(reply[:end], is_growing=True)
    deltas += parts.advance(reply, is_growing=False)
    thinking, answer = ("".join(d.text for d in deltas if isinstance(d, kind)) for kind in (ThinkingDelta, AnswerDelta))
    calls = [delta for delta in deltas if isinstance(delta, ToolCall)]
    assert (thinking, answer, calls) == (parts.thinking, parts.answer, parts.tool_calls)
    assert len({call.id for call in calls}) == len(calls)
    return thinking.strip(), answer.strip(), [(call.name, call.arguments) for call in calls]


@pytest.mark.parametrize("form", SYNTAXES)
@pytest.mark.parametrize("step", [1, 7, 1000])
def test_two_calls_come_apart_from_the_thinking_and_the_answer(form, step):
    reply = f"<think>Not {CALLS[form]} yet</think>I will look.\n{CALLS[form]}\n{CALLS[form]}"

    assert streamed(reply, form, step) == (f"Not {CALLS[form]} yet", "I will look.", [("weather", ARGUMENTS)] * 2)


def test_gpt_oss_calls_in_a_message_of_its_own():
    reply = (
        "<|channel|>analysis<|message|>Look it up.<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.weather <|constrain|>json<|message|>{_JSON}"
    )

    assert streamed(reply, "harmony") == ("Look it up.", "", [("weather", ARGUMENTS)])


def test_llama_may_leave_its_marker_out_but_other_json_is_an_answer():
    assert streamed(_NAMED, "bare json") == ("", "", [("weather", ARGUMENTS)])
    assert streamed('{"name": "Ada"}', "bare json") == ("", '{"name": "Ada"}', [])


def test_an_end_marker_inside_an_argument_does_not_end_the_call():
    reply = '<tool_call>{"name": "weather", "arguments": {"city": "</tool_call>"}}</tool_call>'

    assert streamed(reply, "json") == ("", "", [("weather", {"city": "</tool_call>"})])


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("json", '<tool_call>{"name": "weather", "arguments": {"city": "Os'),
        ("json", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("json", "Write <tool_call> to call one."),
        ("python", "<|tool_call_start|>[weather(city=__import__('os').getcwd())]<|tool_call_end|>"),
    ],
)
def test_what_only_looks_like_a_call_stays_text(form, reply):
    assert streamed(reply, form) == ("", reply, [])


def test_without_tools_a_call_is_text():
    assert streamed(CALLS["json"], "json", tools=None) == ("", CALLS["json"], [])


@given(st.sampled_from(list(SYNTAXES)), st.data())
def test_any_reply_streams_to_what_it_gives_whole(form, draws):
    pieces = [*marker_tokens(form), CALLS[form], "<think>", "</think>", " ", "\n", "a", '"', "{", "}", "<", "["]
    reply = "".join(draws.draw(st.lists(st.sampled_from(pieces), max_size=6)))

    assert streamed(reply, form) == streamed(reply, form, step=10_000)


def test_a_name_may_have_dashes_in_a_call_that_is_written_as_python():
    reply = '<|tool_call_start|>[get-the-weather(city="Oslo")]<|tool_call_end|>'

    assert streamed(reply, "python") == ("", "", [("get-the-weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    "optional", [{"type": ["string", "null"]}, {"anyOf": [{"type": "string"}, {"type": "null"}]}, {"enum": ["101"]}]
)
def test_digits_stay_a_string_however_the_schema_asks_for_one(optional):
    tools = [{"name": "weather", "parameters": {"properties": _PROPERTIES | {"zip": optional}}}]

    assert streamed(CALLS["xml"], "xml", tools=tools) == ("", "", [("weather", ARGUMENTS)])
