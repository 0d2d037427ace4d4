"""Whatever a grammar lets a model write must be read back as the calls that it was written for."""

import random

import jsonschema
import llguidance
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.case import Options
from engine.prompt.grammar import GrammarWriter
from engine.prompt.reply_parts import ReplyParts
from engine.prompt.tool_calls import SYNTAXES, marker_tokens

SCHEMA = {
    "type": "object",
    "properties": {"text": {"enum": ['a "b", c: </tool_call', "é"]}, "n": {"enum": [1, None]}},
    "required": ["text"],
}
TOOLS = [{"name": name, "parameters": SCHEMA, "strict": True} for name in ("get", "get_more", "other")]
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]


class Model:
    """Has a token for each byte, and with `markers` one for each of them."""

    def __init__(self, markers):
        vocabulary = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        self.own = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
        self.own.pre_tokenizer, self.own.decoder = (
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            decoders.ByteLevel(),
        )
        self.own.add_special_tokens(["<eos>", *markers])
        self.tokenizer = llguidance.LLTokenizer(self.own.to_str(), eos_token=0)

    def matcher(self, options, form, tag="", begins=False):
        grammar = GrammarWriter(options, form, self.own.token_to_id).write(tag, begins_in_thinking=begins)
        return llguidance.LLMatcher(self.tokenizer, grammar, log_level=0)

    def takes(self, matcher, text):
        return matcher.consume_tokens(self.own.encode(text).ids)

    def write_at_random(self, matcher, seed):
        choices, tokens = random.Random(seed), []
        while not matcher.is_stopped():
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            tokens.append(choices.choice(allowed))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.own.decode([token for token in tokens if token], skip_special_tokens=False)


def markers_of(form):
    return HARMONY if form == "harmony" else [*marker_tokens(form), "<think>", "</think>"]


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("form", [*SYNTAXES, "harmony"])
def test_a_required_call_has_one_of_the_names_and_fitting_arguments(form, has_tokens):
    model, options = Model(markers_of(form) if has_tokens else []), Options(tools=TOOLS, must_call=("get", "get_more"))
    names = set()
    for seed in range(12):
        reply, parts = model.write_at_random(model.matcher(options, form), seed), ReplyParts(False, form, options)
        for end in range(len(reply)):
            parts.advance(reply[:end], is_growing=True)
        parts.advance(reply, is_growing=False)

        assert parts.tool_calls and (parts.answer, parts.thinking) == ("", ""), reply
        for call in parts.tool_calls:
            jsonschema.validate(call.arguments, SCHEMA)
            names.add(call.name)
    assert names == {"get", "get_more"}


@pytest.mark.parametrize("has_tokens", [True, False])
def test_thinking_and_text_stay_free_and_a_strict_tools_call_does_not(has_tokens):
    model, call = (
        Model(markers_of("json") if has_tokens else []),
        '<tool_call>\n{"name": "get", "arguments": %s}\n</tool_call>',
    )
    good, bad, as_json = call % '{"text": "é"}', call % '{"text": 5}', Options(tools=TOOLS, json_schema=SCHEMA)

    for options, begins, text, is_allowed in [
        (Options(tools=TOOLS), False, "Only <b>text</b>.", True),
        (Options(tools=TOOLS), False, f"<think>Hm.</think>\n\nOne moment. {good}\n{good}", True),
        (Options(tools=TOOLS), True, f"Or {{5}}?</think>{good}", True),
        (Options(tools=TOOLS), False, f"One moment. {bad}", False),
        (Options(tools=TOOLS, single_call=True), False, f"{good}\n{good}", False),
        (as_json, False, good, True),
        (as_json, True, 'Hm.</think>\n\n{"text": "é"}', True),
        (as_json, False, '<think>Hm.</think>{"text": "é"}', False),
    ]:
        matcher = model.matcher(options, "json", "<think>", begins)

        assert (model.takes(matcher, text) and matcher.is_accepting()) == is_allowed, text


def test_gpt_oss_thinks_in_its_channel_before_its_json():
    model, options = Model(HARMONY), Options(json_schema=SCHEMA, think=True)
    reply = '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{"text": "é"}'

    assert model.takes(matcher := model.matcher(options, "harmony", "<|channel|>analysis<|message|>"), reply)
    assert matcher.is_accepting()
