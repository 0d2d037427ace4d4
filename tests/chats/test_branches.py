from msgspec.structs import replace

from engine.case import Message, Outcome
from engine.chats.branches import messages_for, turns_left_out
from engine.chats.conversation import Conversation
from engine.chats.records import ChatSettings, Turn, title_for
from engine.prompt.attachments import Attachment
from tests.support.chats import REQUEST, answer, talk


def replies(conversation):
    return [turn.reply for turn in conversation.turns]


def test_an_edit_starts_a_branch_and_each_branch_keeps_what_followed(history):
    chat = talk(history, "a", "A", "b", "B", "c", "C")
    original = chat.turns[1]

    edited = answer(chat, chat.send("b2", (), REQUEST, edits=original), "B2")

    assert replies(chat) == ["A", "B2"] and chat.tree.versions(edited) == [original, edited]
    assert [message.content for message in chat.tree.case(edited).messages] == ["a", "A", "b2"]
    chat.show(original)
    assert replies(chat) == replies(Conversation(history, history.load(chat.chat.id))) == ["A", "B", "C"]


def test_a_continued_reply_is_a_version_whose_case_ends_with_the_reply_so_far(history):
    chat = talk(history, "a", "Once upon")

    continued = answer(chat, chat.extend(chat.turns[0], REQUEST), " a time")

    assert [turn.reply for turn in chat.tree.versions(continued)] == ["Once upon", "Once upon a time"]
    assert chat.tree.case(continued).messages == [Message("user", "a"), Message("assistant", "Once upon")]


def test_regenerating_samples_on_the_same_model_and_keeps_the_seed_on_another(history):
    chat = talk(history, "a", "A")
    first = chat.turns[0]
    first.outcome = Outcome(search={"do_sample": False})

    again = chat.regenerate(first, chat.request("model", "auto", None)).request.options
    other = chat.regenerate(first, chat.request("other", "auto", None)).request.options
    chat.configure(ChatSettings(temperature=0))
    greedy = chat.regenerate(first, chat.request("model", "auto", None)).request.options

    assert again.temperature > 0 and again.seed != first.request.options.seed
    assert (other.temperature, other.seed, greedy.temperature) == (None, first.request.options.seed, 0)


def test_a_prompt_that_got_no_reply_joins_the_next_one():
    earlier = [Turn(prompt=prompt, reply=reply, request=REQUEST) for prompt, reply in ("aA", ("b", ""), "cC", "dD")]

    contents = [message.content for message in messages_for("S", earlier, Message("user", "e"))]

    assert contents == ["S", "a", "A", "b\n\nc", "C", "d", "D", "e"]
    assert [turns_left_out(earlier, messages) for messages in (0, 2, 4, 6)] == [0, 1, 3, 4]


def test_a_title_is_the_start_of_the_first_message_or_else_its_files():
    turn = Turn(prompt="\n# " + "long words " * 9 + "\nmore", request=REQUEST)

    assert title_for(turn) == "long words long words long words long words long…"
    assert title_for(replace(turn, prompt="灯" * 99)) == "灯" * 48 + "…"
    assert title_for(replace(turn, prompt="", attachments=(Attachment("a.py", "x"),))) == "a.py"


def test_a_chat_that_was_deleted_elsewhere_comes_back_whole_with_its_next_message(history):
    chat = talk(history, "a", "A")
    history.delete(chat.chat.id)

    chat.send("b", (), REQUEST)

    assert [turn.prompt for turn in history.load(chat.chat.id).turns] == ["a", "b"]
