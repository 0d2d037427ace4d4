"""Use each feature from the installed copy, because a file that the build pruned breaks one silently."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

from PIL import Image

from engine.models.tiny import write_tiny_checkpoint
from tests.reference import families
from tests.support import tools
from tests.support.chats import write_pdf
from tests.support.gguf_files import write_gguf
from tests.support.models import write_scripted_checkpoint

LOCAL = Path(os.environ["LOCALAPPDATA"])
ROOT, DATA, FILES = LOCAL / "Programs" / "DML Chat", LOCAL / "dmlchat", LOCAL / "Modèles 模型"
SHORT = "--max-tokens", 3, "--context", 128


def fill_as_a_clone_would():
    write_tiny_checkpoint(FILES / "tiny")
    for arguments in ("models", "add", FILES / "tiny"), ("chat", "--device", "cpu", "--max-tokens", "2"):
        subprocess.run([sys.executable, "main.py", *arguments], input=b"Keep me\n", capture_output=True, check=True)


def use_all(app):
    with step("each backend on DirectML, despite the user's own Python packages"):
        (theirs := Path(os.environ["APPDATA"], "Python/Python312/site-packages")).mkdir(parents=True)
        (theirs / "onnxruntime.py").write_text("raise ImportError('not ours')")
        os.environ.update(PYTHONPATH=str(theirs), PYTHONHOME=str(theirs))
        replies = [ask("tiny", "--backend", backend, "--temperature", 0) for backend in ("genai", "direct")]
        del os.environ["PYTHONPATH"], os.environ["PYTHONHOME"]
        (theirs / "onnxruntime.py").unlink()
        assert [reply["backend"] for reply in replies] == ["genai", "direct"]
        assert not any("\ufffd" in line["text"] for line in replies[0]["log"]), "the runtime garbled a path"
    with step("a report"):
        with zipfile.ZipFile(dmlchat("report", "--out", FILES / "report.zip", "--json")["path"]) as report:
            content = b"".join(map(report.read, report.namelist())).decode(errors="replace")
        assert "DirectML.dll" in content and "Zoë" not in content
    with step("WebGPU"):
        outcome = ask("tiny", "--device", "webgpu:0", "--temperature", 0, "--backend", "direct", provider="webgpu")
        assert outcome["text"] == replies[0]["text"]
    with step("a GGUF file, and a PDF"):
        write_gguf(FILES / "packed.gguf", FILES / "tiny", ("Q8_0",))
        dmlchat("models", "add", FILES / "packed.gguf", "--name", "packed")
        ask("packed", "--file", write_pdf(FILES / "a.pdf", "Oil it"), "--save-case", FILES / "case.json")
        assert "Oil it" in (FILES / "case.json").read_text("utf-8")
    with step("an image"):
        dmlchat("models", "add", families.unpack(FILES / "families") / "smolvlm", "--device", "cpu")
        photos = [FILES / f"photo.{kind}" for kind in ("webp", "avif")]  # each has a library of its own
        for photo in photos:
            Image.open(io.BytesIO(families.picture())).save(photo)
        ask("smolvlm", *(f"--file={photo}" for photo in photos), "--device", "cpu", "--context", 512, provider="cpu")
    with step("an MCP tool"):
        dmlchat("tools", "add", "kit", "--", *tools.COMMAND)
        options = "--tools", "kit", "--allow-tools", "--device", "cpu", "--json"
        dmlchat("models", "add", tools.write_caller(FILES / "caller"), "--device", "cpu")
        assert dmlchat("ask", "Add", "--model", "caller", *options)["tool_calls"][0]["result"].startswith("5 ")
    with step("the server, with a JSON schema"), server() as url:
        schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
        body = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "format": schema, "stream": False}
        request = urllib.request.Request(
            f"{url}/api/chat", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            assert json.loads(json.load(response)["message"]["content"]) == {"a": 1}
    with step("capture"):
        crash = sys.executable, "-c", "import faulthandler; faulthandler._read_null()"
        printed = dmlchat("capture", "--out", FILES / "crash.zip", "--", *crash, status=1)
        with zipfile.ZipFile(FILES / "crash.zip") as report:
            assert b"python312.dll" in report.read("summary.md") and "0xC0000005" in printed, printed
    with step("each backend on Windows ML's runtime"):
        dmlchat("runtimes", "add", "winml-0.18.0")
        for backend in "genai", "direct":
            outcome = ask("tiny", "--runtime", "winml-0.18.0", "--backend", backend, "--temperature", 0)
            assert (outcome["runtime"], outcome["backend"]) == ("winml-0.18.0", backend)
            assert outcome["text"] == replies[0]["text"]
    with step("every module, and a formula in the window"):
        home = {"DMLCHAT_HOME": str(FILES / "home")}
        script = Path(__file__).with_name("in_the_window.py")
        model = write_scripted_checkpoint(FILES / "formula", r"So $\frac{a}{b^2}$.")
        subprocess.run([app / "python.exe", "-I", script, model], env=os.environ | home, check=True, timeout=180)


def dmlchat(*arguments, root=ROOT, status=0):
    command = [root / "bin" / "dmlchat.exe", *map(str, arguments)]
    done = subprocess.run(command, input="", capture_output=True, encoding="utf-8", cwd=FILES)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return json.loads(done.stdout) if "--json" in arguments else done.stdout


def ask(model, *options, root=ROOT, provider="dml"):
    outcome = dmlchat("ask", "Héllo * 世界", "--model", model, *SHORT, "--json", *options, root=root)
    assert outcome["output_tokens"] and outcome["device"]["provider"] == provider and outcome["device"]["verified"]
    return outcome


@contextlib.contextmanager
def server():
    command = ROOT / "bin" / "dmlchat.exe", "serve", "--port", "0", "--device", "cpu", "--json"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline() or process.stderr.read())["url"]
        finally:
            process.kill()


@contextlib.contextmanager
def step(name):
    began = time.monotonic()
    yield
    print(f"ok: {name} ({time.monotonic() - began:.0f} s)", flush=True)
