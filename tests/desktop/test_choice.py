"""The model and the adapter change only when the user asks for it."""

import asyncio

import pytest

from engine.chats.records import TurnRequest
from engine.diagnostics import Fix
from engine.events import LibraryChanged
from engine.models.library import Library
from tests.reference import cases
from tests.support import until
from tests.support.chats import answer, stored, talk
from tests.support.models import write_scripted_checkpoint
from tests.support.window import choose, drop


@pytest.fixture
async def window(open_scripted):
    return await open_scripted("Good day")


def chat_with(model, adapter=None):
    with stored() as history:
        chat = talk(history, "a", "A")
        answer(chat, chat.regenerate(chat.turns[0], TurnRequest(model=model, adapter=adapter)), "B")
    return chat.chat.id


async def test_a_finished_download_is_offered_and_not_chosen(window, hub, tmp_path):
    write_scripted_checkpoint(tmp_path / "fresh", "Hello")
    hub.publish("someone/fresh", tmp_path / "fresh")

    window.controller.pull("someone/fresh")
    await until(lambda: window.suggestion.isVisible() and window.toolbar.models.count() == 3)

    assert window.toolbar.models.currentText() == "scripted" and window.suggestion.label.text() == "fresh is ready."
    window.suggestion.accept.click()
    assert window.toolbar.models.currentText() == "fresh" and window.suggestion.isHidden()


async def test_a_fix_that_arrives_after_another_model_was_chosen_is_only_offered(window, tmp_path):
    write_scripted_checkpoint(tmp_path / "variant", "Hello")
    repeated = []

    window.controller.apply(Fix("Use the variant", add=tmp_path / "variant"), lambda: repeated.append(True))
    choose(window.toolbar.models, "tiny")
    await until(window.suggestion.isVisible)

    assert window.controller.model == "tiny" and not repeated


async def test_no_other_model_takes_the_place_of_one_that_is_gone(window, open_window, home, tiny):
    window.controller.remember(model="tiny")
    await window.controller.close()
    window, library = await open_window(), Library(home / "models")

    await window.controller.service.remove("tiny")
    await until(window.notice.isVisible)

    assert window.controller.model is None and "tiny is not in your library" in window.notice.label.text()
    restarted = await open_window()
    assert restarted.controller.model is None and "tiny is not in your library" in restarted.notice.label.text()
    await asyncio.to_thread(library.add, tiny, None, "fp32", "cpu", lambda _: None)
    window.controller._on_event(LibraryChanged())
    await until(lambda: window.toolbar.models.currentText() == "tiny")


async def test_an_added_adapter_is_offered_and_a_reopened_chat_offers_its_own(window, tmp_path):
    controller, offer = window.controller, window.chat.status.own_model
    choose(window.toolbar.models, "tiny")
    drop(window, cases.write_adapter(tmp_path / "poet", "q-and-v"))
    await until(lambda: window.suggestion.isVisible() and controller.stored_adapters)
    assert controller.adapter is None
    choose(window.toolbar.models, "scripted")

    await window.chat.state.open(chat_with("tiny", "poet"))

    assert (controller.model, offer.label.text()) == ("scripted", "This chat used tiny with the adapter poet.")
    await until(offer.isVisible)
    offer.accept.click()
    assert (controller.model, controller.adapter) == ("tiny", "poet") and offer.isHidden()


async def test_a_reopened_chat_says_that_its_model_or_its_adapter_is_gone(window):
    offer = window.chat.status.own_model

    await window.chat.state.open(chat_with("scripted"))
    assert offer.isHidden()
    await window.chat.state.open(chat_with("lost"))
    await until(offer.isVisible)
    assert "lost, which is not in your library" in offer.label.text() and offer.accept.isHidden()
    await window.chat.state.open(chat_with("tiny", "lost"))
    assert "lost, which has been removed" in offer.label.text()
    offer.accept.click()

    assert (window.controller.model, window.controller.adapter) == ("tiny", None)
