"""Find which of the files of a GenAI folder are missing, cut short or unreadable, without reading its weights."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine import known_issues
from engine.base.errors import UserError, describe
from engine.base.files import decode_json
from engine.case import Finding, Level
from engine.models.confinement import way_out
from engine.models.folder import CONFIG_NAME, GenaiFolder, file_stamp, open_folder
from engine.models.gguf.files import is_gguf
from engine.models.graph_facts import graph_files
from engine.models.manifest import listed_files
from engine.models.named_files import named_files
from engine.models.names import LFS_POINTER

REPAIR = "repair"  # among a Finding's actions, it says that a fresh copy of the model's files would help
_FIX = (
    "If DML Chat downloaded or converted the model, repair it ('dmlchat models repair NAME'). Otherwise copy or "
    "download its folder again."
)


def damage_in(path: Path) -> list[Finding]:
    """Return a finding for each file of the GenAI folder `path` that is missing or damaged. A whole folder has none.

    It covers the configuration, the tokenizer, and the graphs and weights of all the model's parts. Asking again about
    unchanged files is quick.
    """
    try:
        return damage_of(open_folder(path))
    except (UserError, OSError) as error:
        return [not_a_model(path, describe(error))]


def damage_of(folder: GenaiFolder) -> list[Finding]:
    """Do what `damage_in` does, for a folder whose configuration has been read."""
    try:
        return list(_damage(folder)) or list(unlike_manifest(folder.path))
    except OSError as error:
        return [_damaged(describe(error))]


def not_a_model(path: Path, why: str) -> Finding:
    """Return the finding for a path whose configuration cannot be read, for the reason `why`."""
    with contextlib.suppress(OSError):  # such as a folder that may not be read, which `why` says already
        if (config := path / CONFIG_NAME).is_file():
            return _file_problem(config, 1) or replace(check_finding("config-parse", "problem", why), actions=[REPAIR])
        if is_gguf(path) or any(path.glob("*.gguf")) or (path / "config.json").exists():
            return check_finding("model-file-missing", "problem", why, "This is not an ONNX Runtime GenAI model")
    return replace(check_finding("model-file-missing", "problem", why), actions=[REPAIR])


def check_finding(issue_id: str, level: Level, evidence: str, title: str | None = None) -> Finding:
    """Return the finding for a known issue, with the level, the evidence and optionally the title that are given."""
    found = replace(known_issues.general_issue(issue_id).finding(evidence), level=level)
    return replace(found, title=title) if title else found


def _damage(folder: GenaiFolder) -> Iterator[Finding]:
    """Yield what is wrong with each file. One that leaves the folder is not touched: see engine.models.hazards."""
    needed = [file for file in named_files(folder.document) if file.is_needed]
    if not any(file.is_graph and file.keys[:2] == ("model", "decoder") for file in needed):
        yield _damaged(f"{folder.path / CONFIG_NAME} names no graph for the model's decoder.")
    files = {file.name: file.is_graph for file in needed} | {"tokenizer.json": False}
    if os.path.lexists(folder.path / "tokenizer_config.json"):
        files["tokenizer_config.json"] = False
    for name, is_graph in files.items():
        if way_out(folder.path, name):
            continue
        path = folder.path / name
        if problem := _file_problem(path, 1):
            yield problem
        elif is_graph:
            yield from _graph_damage(folder.path, name)
        elif path.suffix == ".json" and not _is_json(path, file_stamp(path)):
            yield _damaged(f"{path} is not valid JSON: it is damaged or incomplete.")


def unlike_manifest(folder: Path) -> Iterator[Finding]:
    """Yield what only the manifest can show, such as a chat template that has gone."""
    for name, size in listed_files(folder):
        if not way_out(folder, name) and (problem := _file_problem(folder / name, size)):
            yield problem


def _graph_damage(folder: Path, graph: str) -> Iterator[Finding]:
    files, within = graph_files(folder / graph), Path(graph).parent
    if not files.is_whole:
        yield _damaged(f"{folder / graph} is not an ONNX model: it is damaged or incomplete.")
    for name, size in files.sizes.items():
        if not way_out(folder, name, within) and (problem := _file_problem(folder / within / name, size)):
            yield problem


def _file_problem(path: Path, needed_bytes: int) -> Finding | None:
    """Return a finding if a file is missing, is a Git LFS pointer, or is shorter than `needed_bytes`."""
    if not path.is_file():
        return _missing(f"{path} does not exist.")
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            return _damaged(f"{path} is a Git LFS pointer. Run 'git lfs pull' there.")
    if (size := path.stat().st_size) < needed_bytes:
        return _damaged(f"{path} is truncated: it has {size:,} bytes, and needs at least {needed_bytes:,}.")
    return None


@functools.lru_cache(maxsize=256)
def _is_json(path: Path, _stamp: object) -> bool:
    data = path.read_bytes()
    try:
        msgspec.json.decode(data, type=msgspec.Raw)  # builds no objects, of which a tokenizer has a million
    except (msgspec.DecodeError, RecursionError):
        try:
            decode_json(data, path)  # also takes a byte-order mark, UTF-16 and Infinity
        except UserError:
            return False
    return True


def _missing(evidence: str) -> Finding:
    cause = "It was deleted, a copy or a download was cut short, or its drive is not connected."
    return replace(check_finding("model-file-missing", "problem", evidence), cause=cause, fix=_FIX, actions=[REPAIR])


def _damaged(evidence: str) -> Finding:
    cause = "A copy or a download was cut short, or the disk has a fault."
    return replace(check_finding("model-file-damaged", "problem", evidence), cause=cause, fix=_FIX, actions=[REPAIR])
