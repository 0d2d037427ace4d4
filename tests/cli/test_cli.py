import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from engine.case import read_case
from engine.models.names import STARTER
from tests.support import ROOT, command, dmlchat, dmlchat_json, is_gone, posix_only


def ask(model, *arguments, **options):
    return dmlchat_json("ask", *arguments, "--model", model, "--device", "cpu", "--max-tokens", 20, **options)


def test_ask_prints_only_the_reply_and_json_holds_the_contract(tiny):
    outcome = ask(tiny, "Hello")
    plain = dmlchat("ask", "Hello", "--model", tiny, "--device", "cpu", "--max-tokens", 20)

    assert outcome.keys() >= {
        "status", "stage", "text", "device", "adapter", "prompt_tokens", "output_tokens", "first_token_seconds",
        "tokens_per_second", "findings",
    }  # fmt: skip
    assert outcome["device"].keys() >= {"id", "name", "provider", "evidence"}
    assert plain.stdout == outcome["text"] + "\n"
    assert outcome["device"]["evidence"] in plain.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_on_standard_input_is_read_in_any_encoding(tiny, tmp_path, encoding):
    ask(tiny, "-", "--save-case", tmp_path / "case.json", stdin="Grüße,\r\n世界 👨‍🔧\r\n".encode(encoding))

    assert read_case(tmp_path / "case.json").messages[0].content == "Grüße,\n世界 👨‍🔧"


def test_a_prompt_in_a_code_page_is_read_and_its_encoding_named(tiny, tmp_path):
    options = "--model", tiny, "--max-tokens", 1, "--save-case", tmp_path / "case.json"

    done = dmlchat("ask", "-", *options, stdin="Grüße aus Köln".encode("cp1252"))

    assert read_case(tmp_path / "case.json").messages[0].content == "Grüße aus Köln"
    assert "Standard input was read as" in done.stderr


def test_a_prompt_is_never_expanded(tiny, tmp_path):
    ask(tiny, "*", "--system", "%PATH% ~", "--save-case", tmp_path / "case.json")

    assert [message.content for message in read_case(tmp_path / "case.json").messages] == ["%PATH% ~", "*"]


def test_a_saved_case_holds_the_options_as_given_even_when_chat_refuses_them(tiny, tmp_path):
    path = tmp_path / "case.json"

    outcome = ask(tiny, "Hello", "--top-k", 10**6, "--context", 24, "--save-case", path, status=1)

    saved = read_case(path)
    assert (outcome["status"], outcome["stage"]) == ("error", "start")
    assert (saved.options.top_k, saved.options.context, saved.options.temperature) == (10**6, 24, None)
    assert re.fullmatch("[0-9a-f]{64}", saved.model.files["model.onnx.data"])
    assert saved.runtime in ("0.13.1", "0.18.0")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["ask", "Hi", "--model", "nothing"], 1, "no model named 'nothing'"),
        (["ask", "Hi", "--model", "x", "--device", "gpu:9"], 1, "gpu:9 is not present"),
        (["ask", "Hi", "--model", "x", "--device", "tpu"], 2, "not a device"),
        (["ask", "Hi", "--temperature", "-1"], 2, "temperature is -1"),
        (["ask", "Hi", "--top-k", "many"], 2, "--top-k"),
        (["ask", " "], 2, "empty"),
        (["ask", "Hi"], 1, "offline"),
        (["models", "remove", "nothing"], 1, "no model named"),
        (["models", "pull", "not a repository"], 2, "OWNER/NAME"),
        (["frobnicate"], 2, "No such command"),
    ],
)
def test_bad_input_gives_one_json_document_and_the_right_status(arguments, status, words):
    assert words in dmlchat_json(*arguments, status=status)["error"]


def test_an_oversized_prompt_is_refused(tiny):
    assert "limit of 8 MB" in ask(tiny, "-", stdin=b"x" * 9 * 2**20, status=1)["error"]


def test_plain_ask_fetches_the_starter_once(hub, checkpoint):
    hub.publish(STARTER, checkpoint)

    first = dmlchat("ask", "Hello", "--device", "cpu", "--max-tokens", 20)
    hub.refusal = (500, {})
    second = dmlchat("ask", "Hello", "--device", "cpu", "--max-tokens", 20)

    assert first.returncode == second.returncode == 0
    assert "Downloading" in first.stderr and "Converting" in first.stderr
    assert first.stdout == second.stdout


def test_models_can_be_added_listed_used_and_removed(checkpoint):
    added = dmlchat_json("models", "add", checkpoint, "--name", "mine", "--precision", "int4", "--device", "cpu")

    assert dmlchat_json("models", "list")["models"] == [added]
    assert ask("mine", "Hello")["text"] == ask(added["path"], "Hello")["text"]
    assert dmlchat_json("models", "remove", "mine")["name"] == "mine"
    assert dmlchat_json("models")["models"] == []


def test_a_report_that_cannot_be_written_is_refused_before_its_run(tmp_path):
    (tmp_path / "file").touch()

    done = dmlchat("report", "--out", tmp_path / "file" / "report.zip")

    assert done.returncode == 1 and done.stderr.startswith("Error:") and "cannot be written" in done.stderr


def test_devices_always_offers_the_cpu():
    assert dmlchat_json("devices")["devices"][-1].items() >= {"id": "cpu", "provider": "cpu"}.items()


def test_commands_import_neither_qt_nor_the_runtime(tiny):
    arguments = command("ask", "Hello", "--model", tiny, "--device", "cpu", "--max-tokens", 1)
    done = subprocess.run([sys.executable, "-X", "importtime", *arguments[1:]], capture_output=True)

    assert done.returncode == 0 and b"engine.inference.execution" in done.stderr
    assert not re.search(rb"\| +(PySide6|onnxruntime)", done.stderr)


@pytest.fixture
def streaming(tiny):
    """An endless `ask`, once its first bytes have come through the pipe."""
    arguments = command("ask", "Hello", "--model", tiny, "--device", "cpu", "--context", 100_000)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as app:
        assert app.stdout.read(1)
        yield app
        app.kill()


def test_no_worker_outlives_a_killed_app_even_if_it_is_frozen(streaming):
    worker = [p for p in psutil.Process(streaming.pid).children(recursive=True) if "boot.py" in str(p.cmdline())][-1]
    worker.suspend()

    streaming.kill()

    deadline = time.monotonic() + 20
    while not is_gone(worker.pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert is_gone(worker.pid)


@posix_only
def test_ctrl_c_stops_the_reply(streaming):
    streaming.send_signal(signal.SIGINT)

    assert b"[Stopped" in streaming.communicate()[1]


@posix_only
def test_ctrl_c_while_the_model_loads_is_a_failure_and_speaks_of_no_download(tiny):
    arguments = command("ask", "Hello", "--model", tiny, "--device", "cpu")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as app:
        assert b"Loading" in app.stderr.readline()
        app.send_signal(signal.SIGINT)
        said = app.communicate()[1]

    assert app.returncode == 1 and b"Interrupted" in said and b"download" not in said


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize(
    ("arguments", "redirection", "status", "said"),
    [
        (["models", "list", "--json"], ">/dev/full", 1, "output could not be written"),
        (["models", "catalog"], ">/dev/full", 1, "output could not be written"),
        (["--help"], ">/dev/full", 1, "output could not be written"),
        (["models", "remove", "none", "--json"], "2>/dev/full", 1, '"status": "error"'),
        (["models", "list", "--json"], ">&- 2>&-", 0, ""),
        (["ask", "-"], "<&-", 2, "The prompt is empty"),
    ],
)
def test_a_closed_or_full_standard_stream_gives_no_traceback(arguments, redirection, status, said):
    done = subprocess.run(
        ["sh", "-c", f'"$@" {redirection}', "sh", *command(*arguments)], capture_output=True, text=True
    )

    assert done.returncode == status and said in done.stdout + done.stderr
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


@posix_only
def test_a_closed_pipe_ends_the_command_quietly(streaming):
    streaming.stdout.close()

    assert b"Traceback" not in streaming.stderr.read()
    assert streaming.wait() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can be without a display")
@pytest.mark.parametrize(("variables", "words"), [({}, "there is no display"), ({"QT_QPA_PLATFORM": "xcb"}, "cannot")])
def test_without_a_display_the_app_says_what_helps(variables, words):
    environment = {k: v for k, v in os.environ.items() if k not in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")}

    done = dmlchat(env=environment | variables)

    assert done.returncode == 1
    assert words in done.stderr and "dmlchat ask" in done.stderr


@pytest.mark.parametrize(
    ("error", "step"),
    [
        ("libEGL.so.1: cannot open shared object file: No such file or directory", "apt install libegl1"),
        ("DLL load failed while importing QtCore: The specified module could not be found.", "vc_redist.x64.exe"),
        ("DLL load failed while importing QtCore: An Application Control policy has blocked this file.", "Smart App"),
        ("cannot import name 'QtCore'", "Run its installer"),
    ],
)
def test_a_missing_system_library_is_named_with_its_step(tmp_path, error, step):
    (tmp_path / "qasync.py").write_text(f"raise ImportError({error!r})")

    done = dmlchat(env={**os.environ, "PYTHONPATH": str(tmp_path), "QT_QPA_PLATFORM": "offscreen"})

    assert done.returncode == 1 and step in done.stderr


def test_the_launcher_refuses_the_wrong_python():
    pretend = "import runpy, sys; sys.version_info = (3, 9, 0); runpy.run_path('run.py', None, '__main__')"

    done = subprocess.run([sys.executable, "-c", pretend], capture_output=True, text=True, cwd=ROOT)

    assert done.returncode == 1 and "needs Python 3.11 to 3.14, and this is 3.9" in done.stderr
