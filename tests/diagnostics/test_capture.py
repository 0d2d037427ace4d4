"""`capture` on programs that know nothing of us. tests/wine/test_programs.py has what only Windows can do."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import zipfile

import pytest
from onnx import helper

from engine.programs.streams import added_lines
from tests.support import command, dmlchat, dmlchat_json, is_gone, posix_only
from tests.support.graphs import write_graph

pytestmark = posix_only
SLEEPER = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'], start_new_session=True).pid"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "app.py").write_text(f"import os, subprocess, sys, time\n{textwrap.dedent(text)}")
        return sys.executable, "app.py"

    return write


def capture(*program, status, options=()):
    done = subprocess.run(command("capture", "--json", *options, "--", *program), input=b"", capture_output=True)
    assert done.returncode == status, done.stdout + done.stderr
    found = json.loads(done.stdout)
    return found, {name: zipfile.ZipFile(found["path"]).read(name).decode() for name in found["files"]}


def test_a_sound_program_keeps_its_arguments_input_output_and_its_own_sitecustomize(script, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MARK = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = script("""
        import sitecustomize
        print(sys.argv[1:], input(), sitecustomize.MARK)
        sys.stderr.buffer.write(b"odd \\xff bytes\\n")
    """)

    done = subprocess.run(
        command("capture", "--", *program, "--json", "$HOME *"), input=b"typed\n", capture_output=True
    )

    assert done.returncode == 0 and b"odd \xff bytes\n" in done.stderr
    assert done.stdout.startswith(b"['--json', '$HOME *'] typed theirs\n\nThe program ended normally.")


def test_a_terminal_stays_a_terminal(script):
    ours, theirs = os.openpty()
    line = command("capture", "--", *script("print('terminal:', sys.stdin.isatty(), sys.stdout.isatty(), input())"))
    with subprocess.Popen(line, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, b"typed\n")
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)

    assert process.returncode == 0 and b"terminal: True True typed\r\n" in shown
    assert "terminal: True" in zipfile.ZipFile("dmlchat-report.zip").read("logs/original.log").decode()


def test_an_error_of_plain_onnx_runtime_gives_the_cause_the_model_and_a_repro(script, tmp_path):
    model = write_graph(tmp_path / "odd.onnx", [helper.make_node("Unheard", ["x"], ["y"])], {"x": [1, 4]})
    program = script("""
        import onnxruntime
        onnxruntime.InferenceSession("odd.onnx", providers=["CPUExecutionProvider"])
    """)

    found, files = capture(*program, status=1)
    (tmp_path / "repro.py").write_text(files["repro.py"])
    alone = subprocess.run([sys.executable, "-I", "repro.py"], capture_output=True, text=True)

    assert (found["status"], found["exit"]["code"], found["stage"], found["model"]) == ("error", 1, "load", str(model))
    assert found["findings"][0]["id"] == "operator-schema" and any(
        "pybind11_state" in path for path in found["libraries"]
    )
    assert 'app.py", line 4' in "".join(found["crash"]["python_stack"]) and "sitecustomize" not in str(files)
    assert "onnxruntime==" in files["packages.txt"] and "### To reproduce" in files["issue.md"]
    assert "No Op registered" in alone.stderr
    assert dmlchat_json("replay", found["path"], "--model", model, status=1)["verdict"] == "reproduced"
    assert dmlchat_json("explain", found["path"], status=1)["findings"][0]["id"] == "operator-schema"


def test_an_error_of_genai_that_the_program_hides_is_found_and_never_run_again(script, tiny, tmp_path):
    program = script(f"""
        import onnxruntime_genai as og
        open("runs", "a").write("x")
        params = og.GeneratorParams(model := og.Model({str(tiny)!r}))
        params.set_search_options(max_length=64, do_sample=True, top_k=10**6, temperature=0.5)
        try:
            generator = og.Generator(model, params)
            generator.append_tokens([5, 6, 7])
            generator.generate_next_token()
        except RuntimeError:
            sys.exit("Something went wrong")
    """)

    found, files = capture(*program, status=1)
    again = dmlchat_json("report", "--out", "again.zip")

    assert found["findings"][0]["id"] == again["findings"][0]["id"] == "top-k-above-vocabulary"
    assert "**To Reproduce**" in files["issue.md"] and '"vocab_size"' in files["issue.md"]
    assert "'top_k': 1000000" in files["repro.py"] and (tmp_path / "runs").read_text() == "x"


def test_an_option_that_is_no_number_and_packages_with_similar_names_do_no_harm(script, tiny, tmp_path, monkeypatch):
    for name in "google_genai", "numpydoc":
        (info := tmp_path / "site" / f"{name}-0.1.0.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 0.1.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = script(f"""
        import onnxruntime_genai as og
        og.Generator(model := og.Model({str(tiny)!r}), params := og.GeneratorParams(model))
        params.set_search_options(top_k="50")
    """)

    found, files = capture(*program, status=1)

    assert found["stage"] == "generator"
    assert "append_tokens" in files["repro.py"] and "numpydoc" not in files["repro.py"]


def test_a_crash_behind_a_shell_gives_its_signal_and_its_python_stack(script):
    python, name = script("""
        import ctypes
        def inner():
            ctypes.string_at(0)
        inner()
    """)

    found, _ = capture("sh", "-c", '"$0" "$1"; exit $?', python, name, status=1)

    assert (found["status"], found["exit"]["name"], found["findings"][0]["id"]) == (
        "crash",
        "SIGSEGV",
        "access-violation",
    )
    assert any("in inner" in line for line in found["crash"]["python_stack"])


def test_the_output_is_redacted_stays_text_and_fits_an_issue(script, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "very-secret-value")
    program = script("""
        for number in range(20_000):
            print(number, "`" * 3000 if number > 19_900 else "")
        print(os.environ["SOME_API_KEY"], "/home/somebody/x password=hunter22 some.one@example.org <script>")
        sys.exit(3)
    """)

    found, files = capture(*program, "--api-key", "abcd1234", status=1)

    assert found["exit"]["code"] == 3 and "lines left out" in files["logs/original.log"]
    assert not [word for word in ("very-secret", "somebody", "hunter22", "some.one", "abcd1234") if word in str(files)]
    assert "<script>" not in files["report.html"] and 1000 < len(files["issue.md"]) <= 65_536


def test_nothing_is_left_behind_by_a_program_that_ends_or_hangs(script, tmp_path):
    ended, _ = capture(*script(f"open('a', 'w').write(str({SLEEPER}))"), status=0)
    hung, _ = capture(
        *script(f"open('b', 'w').write(str({SLEEPER})); time.sleep(600)"), status=1, options=["--timeout", 5]
    )

    assert "outlived the program" in ended["notices"][0] and hung["status"] == "hang"
    assert all(is_gone(int((tmp_path / name).read_text())) for name in "ab")


def test_nothing_is_left_behind_when_we_are_killed(script):
    line = command("capture", "--", *script(f"print(os.getpid(), {SLEEPER}); time.sleep(600)"))
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        pids = [*map(int, process.stdout.readline().split())]
        process.send_signal(signal.SIGKILL)

    until_s = time.monotonic() + 30
    while not all(map(is_gone, pids)) and time.monotonic() < until_s:
        time.sleep(0.05)
    assert len(pids) == 2 and all(map(is_gone, pids))


def test_what_cannot_be_run_or_written_is_refused_before_anything_runs(script, tmp_path, home):
    program = script("open('ran', 'w')")

    assert "python my_script.py" in dmlchat("capture", "--", "./app.py").stderr
    assert "own data" in dmlchat("capture", "--out", home / "settings.json", "--", *program).stderr
    assert "cannot be written" in dmlchat("capture", "--out", "app.py/r.zip", "--", *program).stderr
    assert dmlchat("capture").returncode == 2 and not (tmp_path / "ran").exists()


def test_only_what_a_console_gained_is_kept():
    assert added_lines(["private", "> run"], ["private", "> run", "new"]) == ["new"]
    assert added_lines(["a", "private", "> run"], ["> run", "new", "more"]) == ["new", "more"]
    assert added_lines(["private"], ["new", "more"]) == ["new", "more"]
