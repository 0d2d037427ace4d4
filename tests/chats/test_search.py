import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.base.errors import UsageError
from engine.chats import search_words
from engine.chats.records import ChatEntry
from engine.chats.store import History
from engine.chats.turn_text import group_of
from engine.prompt.attachments import Attachment
from tests.support.chats import REQUEST, answer, talk

TEXTS = {
    "chinese": "我昨天去了海边的灯台看日落",
    "korean": "서울에서 만나요",
    "french": "Un CAFÉ à Straße",
    "c++": "Use C++ or snake_case, 100% of the time 🎉",
    "c": "Use C and a snake case, 100 times",
    "operators": 'He said "cats AND dogs" NOT x:y -z (a*)',
}


@pytest.mark.parametrize(
    ("query", "expected"),
    {
        "灯台": ["chinese"], "灯": ["chinese"], "台灯": [], "海边 日落": ["chinese"], "서울": ["korean"],
        "cafe": ["french"], "STRASSE": ["french"], "stra": ["french"], "c++": ["c++"], "snake_case": ["c++"],
        "%": ["c++"], "🎉": ["c++"], "snake use": ["c", "c++"], '"cats': ["operators"], '"': ["operators"],
        "NOT x:y": ["operators"], "-z": ["operators"], "*": ["operators"], "cats OR cafe": [], "': DROP": [], " ": [],
    }.items(),
)  # fmt: skip
def test_a_query_is_only_text(query, expected):
    history = History(None)
    names = {talk(history, "?", text).chat.id: name for name, text in TEXTS.items()}

    assert [names[entry.id] for entry in history.search(query, 10)] == expected


@given(parts=st.lists(st.text(min_size=1), min_size=1, max_size=4), index=st.integers(0, 3))
def test_any_word_of_any_message_finds_it_and_it_comes_back_unchanged(parts, index):
    history, text, query = History(None), " ".join(parts), parts[index % len(parts)]
    chat = talk(history, text, "ok").chat

    assert [entry.id for entry in history.search(query, 5)] == (
        [chat.id] if search_words.match_expression(query) else []
    )
    assert history.load(chat.id).turns[0].prompt == text


def test_a_hit_names_its_turn_in_any_branch_and_titles_come_first(history):
    chat = talk(history, "a", "A", "b", "the old " + "word " * 50 + "lighthouse stands")
    hidden = chat.turns[1]
    answer(chat, chat.regenerate(hidden, REQUEST), "nothing")
    titled = talk(history, "c", "C").chat
    talk(history, "d", "D")
    history.change(titled.id, title="Lighthouses")

    by_title, by_text = history.search("lighthouse", 5)

    assert (by_title.id, by_text.turn) == (titled.id, hidden.id)
    assert by_text.excerpt == "…word word word lighthouse stands"
    history.delete(chat.chat.id)
    assert history.search("lighthouse", 5) == [by_title]


def test_hits_are_placed_in_the_text_as_it_was_written():
    text = "Straße ﬁne, café and CAFE"

    assert [text[start:end] for start, end in search_words.find_hits("cafe", text, 9)] == ["café", "CAFE"]


def test_hits_are_placed_right_where_longer_and_shorter_forms_cancel_out():
    text = "ß tide e\u0301 and ﬁ"

    assert [text[start:end] for start, end in search_words.find_hits("tide e f", text, 9)] == ["tide", "e\u0301", "ﬁ"]


@pytest.mark.parametrize("share", [0, 0.4, 1])
@pytest.mark.parametrize("filler", ["Straße ﬁne ", "灯台的日落", "plain text "])
def test_little_of_a_long_attachment_is_folded_to_find_its_excerpt(history, monkeypatch, filler, share):
    text, fold, folded = filler * (200_000 // len(filler)), search_words._fold, []
    at = int(share * len(text))
    chat = talk(history)
    answer(chat, chat.send("Read", [Attachment("a.txt", f"{text[:at]} Grüße ﬂoat {text[at:]}")], REQUEST), "Done")
    monkeypatch.setattr(search_words, "_fold", lambda piece: folded.append(len(piece)) or fold(piece))

    (entry,) = history.search("grusse float", 5)

    assert "Grüße ﬂoat" in entry.excerpt and sum(folded) < len(text) / 5


def test_an_overlong_query_is_refused(history):
    with pytest.raises(UsageError, match="at most 500"):
        history.search("a " * 300, 5)


def test_chats_are_grouped_by_the_calendar():
    def group(day, pinned=False):
        return group_of(ChatEntry("", "", datetime.datetime(2026, 3, day, 23, 59).timestamp(), pinned), today)

    today = datetime.date(2026, 3, 31)
    assert [group(day) for day in (31, 30, 24, 23)] == ["Today", "Yesterday", "Previous 7 days", "Previous 30 days"]
    today = datetime.date(2026, 6, 1)
    assert (group(1), group(1, pinned=True)) == ("March 2026", "Pinned")
