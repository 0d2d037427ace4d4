"""The Server view, and the server that shares the window's model."""

import asyncio
import socket

import httpx2
import psutil
import pytest
from PySide6.QtWidgets import QApplication

from engine.base.settings import SettingsFile
from engine.models.library import Library
from tests.reference.encoders import write_encoder
from tests.support import until
from tests.support.server import Clients, Talk, said
from tests.support.window import click, reply_to, send, text_of
from ui.desktop.diagnostics.report_dialog import ReportDialog


async def switched_on(window):
    window.controller.remember(server_port=0)
    window.buttons["server"].click()
    window.server.switch.click()
    return Clients(await until(lambda: window.server_control.url))


def row(window, at=0):
    table = window.server.requests.table
    return [item.text() for index in range(table.columnCount()) if (item := table.item(at, index))]


async def test_one_switch_serves_chats_model_and_a_crash_has_a_report_button(open_scripted, home, monkeypatch):
    window = await open_scripted("Hi there")
    await reply_to(window, "Hello")
    host, worker = window.controller.service.host, window.side.loaded.pid

    async with await switched_on(window) as clients:
        assert window.server.openai.text() == f"{clients.url}/v1"
        heard = await Talk(clients, "chat", "scripted", streams=True).say("My secret plan")
        await until(lambda: "Done" in row(window))
        assert (heard.text, host.worker_pid) == ("Hi there", worker)
        assert row(window)[1:3] == ["scripted\n/v1/chat/completions", window.side.device.text()]
        assert row(window)[3].startswith(f"{heard.prompt_tokens} in, {heard.output_tokens} out")

        endless = asyncio.create_task(clients.post(model="tiny", messages=said("My secret plan")))
        await until(lambda: host.replies and host.replies[0].so_far().text)
        view = await send(window, "Me too")
        await until(lambda: "another program" in text_of(window.chat))
        psutil.Process(host.worker_pid).kill()
        assert "crashed" in (await endless).json()["error"]["message"]
        await until(lambda: not window.chat.state.is_busy)
        assert view.reply.text == "Hi there"

        monkeypatch.setattr(ReportDialog, "_gather", lambda *_, **__: None)
        await click(window.server, "Report")
        assert row(window)[-1] == "Failed (500)" and "crashed" in window.server.requests.remarks.text()
        dialog = await until(QApplication.activeModalWidget)
        assert (dialog._run.case.model.name, dialog._run.outcome.status) == ("tiny", "crash")
        dialog.reject()

        window.server.switch.click()
        await until(lambda: window.server.status.text() == "Off")
        with pytest.raises(httpx2.ConnectError):
            await clients.http.get("/")
    assert not [path for path in home.rglob("*") if path.is_file() and b"secret plan" in path.read_bytes()]


async def test_the_key_and_the_switch_are_remembered_and_the_tray_keeps_it_serving(open_window, home, monkeypatch):
    monkeypatch.setattr("ui.desktop.window.has_tray", lambda: True)
    first = await open_window()
    async with await switched_on(first):
        await click(first.server, "Settings…")
        dialog = await until(QApplication.activeModalWidget)
        dialog.origins.setText("*")
        await click(dialog, "Save")
        assert "not an origin" in dialog.problem.text()
        dialog.origins.clear()
        await click(dialog, "Make one")
        key = dialog.key.text()
        await click(dialog, "Save")
        await until(lambda: "API key" in first.server.status.text())
        first.server.in_tray.setChecked(True)
    await first.controller.close()

    window = await open_window()
    async with Clients(await until(lambda: window.server_control.url), key) as clients:
        window.close()
        assert window.tray.isVisible() and not window.closed.is_set()
        assert (await clients.ollama.list()).models == [] and (await clients.http.get("/")).status_code == 401

    show, _, _, end = window.tray.contextMenu().actions()
    show.trigger()
    assert window.isVisible() and not window.tray.isVisible()
    end.trigger()
    assert window.closed.is_set() and key not in (home / "settings.json").read_text()


async def test_a_port_in_use_is_named_and_an_embedding_model_is_not_offered_to_chat(open_window, home, tmp_path):
    Library(home / "models").add(write_encoder(tmp_path / "encoder"), None, None, "cpu", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        SettingsFile(home / "settings.json").update(server_is_on=True, server_port=taken.getsockname()[1])
        window = await open_window()
        await until(lambda: "in use by another program" in window.notice.label.text())

    assert not window.server.switch.isChecked() and "Choose another port" in window.server.status.text()
    assert window.controller.model is None and window.toolbar.models.count() == 0
