"""What import-linter cannot see of the layout."""

import ast
import importlib
import inspect
import re
import subprocess
import sys

import pytest

from engine.providers.table import PROVIDERS
from tests.support import ROOT

PARTS = [stub.parent.name for stub in sorted(ROOT.glob("engine/*/__init__.pyi"))]


@pytest.mark.parametrize("name", PARTS)
def test_each_public_name_of_a_part_exists_and_is_not_hidden_by_a_module(name):
    part = importlib.import_module(f"engine.{name}")

    assert part.__all__
    for public in part.__all__:
        assert not inspect.ismodule(getattr(part, public)) and not (ROOT / "engine" / name / f"{public}.py").exists()


def test_only_the_providers_compare_a_providers_name():
    names, found = {provider.name for provider in PROVIDERS}, []
    for path in *ROOT.glob("engine/**/*.py"), *ROOT.glob("ui/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())) if path.parent.name != "providers" else ():
            parts = node.keys if isinstance(node, ast.Dict) else [node] if isinstance(node, ast.Compare) else []
            constants = (inner for part in parts if part for inner in ast.walk(part) if isinstance(inner, ast.Constant))
            found += [f"{path}:{constant.lineno}" for constant in constants if constant.value in names]

    assert found == []


@pytest.mark.parametrize(
    "module", ["ui.cli", "ui.desktop.window", "ui.desktop.models.view", "ui.desktop.diagnostics.view"]
)
def test_the_app_starts_without_its_heavy_libraries(module):
    done = subprocess.run([sys.executable, "-X", "importtime", "-c", f"import {module}"], cwd=ROOT, capture_output=True)
    if done.returncode and b"PySide6" in done.stderr.splitlines()[-2]:
        pytest.skip("Qt's system libraries are missing")

    heavy = rb"\| +(numpy|onnx|tokenizers|jinja2|httpx2|huggingface_hub|chardet|pypdfium2|markdown_it|ziamath|rich)\b"
    heavy += rb"|\| +(msgspec|asyncio)\b" if module == "ui.cli" else b""
    assert done.returncode == 0 and set(re.findall(heavy, done.stderr)) == set()
