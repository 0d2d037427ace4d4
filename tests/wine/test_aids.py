"""Documents and a tool server, from the window, with the models on DirectML."""

from engine.chats.records import ChatSettings
from engine.chats.tools.servers import Servers
from engine.models.library import Library
from tests.reference.encoders import write_encoder
from tests.support import is_gone, until
from tests.support.chats import write_pdf
from tests.support.tools import SERVER, write_caller
from tests.support.window import click, send


async def test_a_reply_searches_a_collection_and_calls_a_stdio_server_that_ends_with_the_window(
    open_window, home, tmp_path
):
    for folder in write_caller(tmp_path / "caller", "pids", is_brief=True), write_encoder(tmp_path / "encoder"):
        Library(home / "models").add(folder, None, None, "dml", lambda _: None)
    (papers := tmp_path / "Пэйперс").mkdir()
    write_pdf(papers / "tides.pdf", "High tide is at noon")
    Servers(home).add(SERVER)
    window = await open_window()
    service, state = window.controller.service, window.chat.state
    await service.finder.add(papers, "Papers")
    window.controller.remember(backend="genai")
    await state.configure(ChatSettings(context=2048, collections=("Papers",), tool_servers=("kit",)))

    view = await send(window, "When is high tide?")
    await until(lambda: state.awaiting_approval or not state.is_busy, 170)
    await click(view.rounds.cards[0], "Allow once")
    await until(lambda: not state.is_busy, 120)

    turn = view.turn
    assert (turn.reply, turn.outcome.device.provider, turn.outcome.notices) == ("It is five.", "dml", [])
    assert [source.label for source in turn.sources] == ["tides.pdf, page 1"] and service.embedder.worker_pid
    pids = [int(pid) for pid in turn.calls[0].result.split()]
    assert len(pids) == 2 and not any(map(is_gone, pids))
    await window.controller.close()
    await until(lambda: all(map(is_gone, pids)))
