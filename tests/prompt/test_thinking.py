import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from engine.case import Message
from engine.models.convert import convert
from engine.models.tiny import CHAT_TEMPLATE
from engine.prompt import answer_of, split_thinking, with_opening_tag
from engine.prompt.prompter import Prompter
from engine.prompt.thinking import spans_of
from tests.support import case
from tests.support.models import write_scripted_checkpoint

OPENED = "A capital is wanted.</think>Oslo."
CHANNELS = "<|channel|>analysis<|message|>A capital is wanted.<|end|><|start|>assistant<|channel|>final<|message|>Oslo."
GEMMA = "<|channel>thought\nA capital is wanted.\n<channel|>Oslo."
REPLIES = [
    (OPENED, True),
    (f"<think>\n{OPENED}", True),
    (f"\n<think>{OPENED}", False),
    (CHANNELS, False),
    (f"{CHANNELS}<|return|>", False),
    (GEMMA, False),
    ("[THINK]A capital is wanted.[/THINK]Oslo.", False),
]
MARKERS = [
    "<think>", "</think>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|channel>", "<channel|>", "[THINK]",
    "[/THINK]",
]  # fmt: skip
OPENING_TEMPLATE = CHAT_TEMPLATE + "<think>\n\n"
QUESTION = Message("user", "Capital?")


def prompter_with(checkpoint, tmp_path, template=CHAT_TEMPLATE, controls=MARKERS):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Prompter(folder), tokenizer


@pytest.mark.parametrize(("reply", "began"), REPLIES)
def test_thinking_and_answer_are_apart_wherever_the_stream_has_got_to(reply, began):
    assert split_thinking(reply, began) == ("A capital is wanted.", "Oslo.", False)
    for end in range(len(reply) + 1):
        if began and reply.startswith("<think>") and end < len("<think>"):
            continue
        thinking, answer, _ = split_thinking(reply[:end], began, is_growing=True)
        assert "A capital is wanted.".startswith(thinking) and "Oslo.".startswith(answer), reply[:end]


def test_a_reply_is_thinking_from_its_first_character_if_the_prompt_opened_it():
    assert split_thinking("A", True, is_growing=True) == ("A", "", True)
    assert answer_of("It never ends <", True) == "It never ends <"


@pytest.mark.parametrize("reply", ["Close it with </think> at the end.", "Write\n</think>\nlast.", f"See {GEMMA}", "<"])
def test_a_reply_that_only_mentions_a_marker_is_all_answer(reply):
    assert split_thinking(reply, False) == ("", reply, False)


def test_a_reply_of_the_first_release_is_split_at_a_closing_tag_on_its_own_line():
    assert split_thinking("Hm\n</think>\n\nOslo.") == ("Hm", "Oslo.", False)
    assert split_thinking(OPENED) == ("", OPENED, False)


def test_a_model_that_forgets_a_header_loses_no_words():
    assert split_thinking("<|channel|>analysis<|message|>Hm<|end|>It is Oslo.", False) == ("Hm", "It is Oslo.", False)


@given(st.lists(st.sampled_from([*MARKERS, "analysis", "final", "thought", "\n", "a b"])).map("".join))
def test_the_spans_of_any_reply_add_up_to_it(reply):
    assert "".join(span.text for span in spans_of(reply)) == reply


@pytest.mark.parametrize("reply", [OPENED, CHANNELS, GEMMA])
def test_markers_that_are_control_tokens_stay_in_the_text(checkpoint, tmp_path, reply):
    prompter, tokenizer = prompter_with(checkpoint, tmp_path)
    stream = prompter.text_stream()

    assert "".join(map(stream.push, tokenizer.encode(f"<|im_start|>{reply}").ids)) == reply


def test_the_end_of_a_turn_is_no_marker_in_a_model_without_channels(checkpoint, tmp_path):
    prompter, tokenizer = prompter_with(checkpoint, tmp_path, controls=["<|end|>"])

    assert prompter.decode(tokenizer.encode("Oslo.<|end|>").ids) == "Oslo."


@pytest.mark.parametrize(
    ("template", "reply", "began"),
    [(OPENING_TEMPLATE, OPENED, True), (CHAT_TEMPLATE, CHANNELS, False), (CHAT_TEMPLATE, GEMMA, False)],
    ids=["opened", "channels", "gemma"],
)
def test_continue_gives_the_model_its_own_tokens_again(checkpoint, tmp_path, template, reply, began):
    prompter, tokenizer = prompter_with(checkpoint, tmp_path, template)
    written = tokenizer.encode(reply).ids

    for end in range(1, len(written)):
        begun = with_opening_tag(prompter.decode(written[:end]), began)
        assert prompter.encode([QUESTION, Message("assistant", begun)]) == prompter.encode([QUESTION]) + written[:end]


def test_another_model_continues_inside_the_thinking(checkpoint, tmp_path):
    prompter, _ = prompter_with(checkpoint, tmp_path)
    messages = [QUESTION, Message("assistant", with_opening_tag("Hm", True))]

    assert prompter.decode(prompter.encode(messages)).endswith("assistant\n<think>\nHm")
    assert prompter.framing(messages).begins_in_thinking


@pytest.mark.parametrize(
    ("reply", "kept"),
    [(with_opening_tag(OPENED, True), "Oslo."), ("<think>Cut short", ""), (CHANNELS, "Oslo."), (GEMMA, "Oslo.")],
)
def test_earlier_thinking_does_not_crowd_the_next_prompt(checkpoint, tmp_path, reply, kept):
    template = "{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}"
    prompter, _ = prompter_with(checkpoint, tmp_path, template)

    tokens = prompter.encode([QUESTION, Message("assistant", reply), Message("user", "And?")])

    assert prompter.decode(tokens) == f"[Capital?][{kept}][And?]"


def test_no_other_control_token_gets_in_through_a_reply_or_a_message(checkpoint, tmp_path):
    prompter, tokenizer = prompter_with(checkpoint, tmp_path, "{{ messages[0].content }}")
    begun = "<|channel|><|im_end|>analysis<|message|><think>"

    tokens = prompter.encode([Message("user", GEMMA), Message("assistant", begun)])

    controls = tokenizer.get_added_tokens_decoder()
    assert [controls[token].content for token in tokens if token in controls] == ["<|channel|>", "<|message|>"]


async def test_a_run_says_from_its_first_token_that_the_template_opened_the_thinking(service, tiny, tmp_path):
    write_scripted_checkpoint(tmp_path / "source", OPENED)
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")
    (tmp_path / "model" / "chat_template.jinja").write_text(OPENING_TEMPLATE)

    async with service.host.submit(case(tmp_path / "model", max_tokens=50)) as reply:
        said = {reply.so_far().began_in_thinking async for _ in reply if reply.so_far().text}
        outcome = await reply.outcome

    assert (said, outcome.text, outcome.began_in_thinking) == ({True}, OPENED, True)
    assert (await service.host.run(case(tiny, "<think>"))).began_in_thinking is False
