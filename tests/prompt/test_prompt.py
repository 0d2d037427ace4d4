import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from engine.base.errors import UserError
from engine.case import Message
from engine.models.tiny import CONTROL_TOKENS
from engine.prompt.budget import fit
from engine.prompt.prompter import Prompter
from tests.support.models import edit_json

typed = st.lists(st.sampled_from([*CONTROL_TOKENS, "\0", "<|", "{{ 7 * 7 }}", "👩‍🚀", "世界"]) | st.text()).map("".join)


@pytest.fixture(scope="module")
def prompter(checkpoint):
    return Prompter(checkpoint)


def with_template(checkpoint, tmp_path, template):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", lambda config: config.update(chat_template=template))
    return Prompter(folder)


@given(text=typed)
def test_whatever_is_typed_stays_text_and_no_system_prompt_is_added(prompter, text):
    tokens = prompter.encode([Message("user", text)])

    assert [token for token in tokens if token < len(CONTROL_TOKENS)] == [1, 2, 1]
    assert prompter.decode(tokens) == f"user\n{text}\nassistant\n"


def test_a_sentencepiece_tokenizer_gives_the_tokens_of_the_whole_rendered_text(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "▁", "a", "b", "\n", "▁a"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer.add_special_tokens([AddedToken("<|user|>", rstrip=True), AddedToken("<|end|>", lstrip=True)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("<|user|>\n{{ messages[0].content }} <|end|>a")
    prompter = Prompter(tmp_path)

    assert prompter.encode([Message("user", "ab a")]) == tokenizer.encode("<|user|>\nab a <|end|>a").ids
    stream = prompter.text_stream()
    assert "".join(stream.push(token) for token in (5, 3, 6, 5, 1, 3)) == "ab a b"
    assert prompter.text_stream(after=[3]).push(5) == " a"


@given(tokens=st.lists(st.integers(0, 265), max_size=60))
def test_streamed_text_equals_the_whole_even_for_invalid_bytes(prompter, tokens):
    stream = prompter.text_stream()

    assert "".join(map(stream.push, tokens)) + stream.finish() == prompter.decode(tokens)


def test_a_template_cannot_reach_python(checkpoint, tmp_path):
    prompter = with_template(checkpoint, tmp_path, "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(UserError, match="unsafe"):
        prompter.encode([Message("user", "x")])


def test_a_templates_own_refusal_is_passed_on(checkpoint, tmp_path):
    prompter = with_template(checkpoint, tmp_path, "{{ raise_exception('No system role') }}")
    with pytest.raises(UserError, match=r"No system role.*Use another model"):
        prompter.encode([Message("system", "x")])


def test_a_model_without_a_template_gets_a_plain_transcript(checkpoint, tmp_path):
    prompter = with_template(checkpoint, tmp_path, None)

    assert prompter.decode(prompter.encode([Message("user", "Hi")])) == "User: Hi\n\nAssistant:"


@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=25), context=st.integers(20, 1500))
def test_the_budget_keeps_the_system_prompt_and_the_newest_turns(prompter, sizes, context):
    system = [Message("system", "S")]
    turns = [Message(role, "x" * size) for size in sizes for role in ("user", "assistant")][:-1]
    try:
        tokens, left_out = fit(prompter, system + turns, context, None)
    except UserError:
        assert len(prompter.encode(system + turns[-1:])) >= context
        return
    assert len(tokens) < context and left_out % 2 == 0
    assert tokens == prompter.encode(system + turns[left_out:])
    assert len(tokens) <= context - context // 4 or left_out == len(turns) - 1
    assert left_out == 0 or len(prompter.encode(system + turns[left_out - 2 :])) > context - context // 4


@given(text=typed, begun=typed)
def test_a_last_message_of_the_assistant_is_continued_and_stays_text(prompter, text, begun):
    tokens = prompter.encode([Message("user", text), Message("assistant", begun)])

    assert [token for token in tokens if token < len(CONTROL_TOKENS)] == [1, 2, 1]
    assert prompter.decode(tokens) == f"user\n{text}\nassistant\n{begun}"


def test_a_template_gets_what_transformers_gives_it(checkpoint, tmp_path):
    template = "{{ tools is none }} {% generation %}{{ messages[0].content }}{% endgeneration %}"
    prompter = with_template(checkpoint, tmp_path, template)

    assert prompter.decode(prompter.encode([Message("user", "Hi")])) == "True Hi"
