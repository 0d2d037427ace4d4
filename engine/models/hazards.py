"""Find what in a model's files would act on the computer: native code, files outside its folder, and unsafe options.

A model is data. `require_safe` is the gate that every load passes, whether or not its other checks are switched on.
"""

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from engine.base.errors import UserError
from engine.case import Finding
from engine.models.confinement import shown, way_out
from engine.models.consent import ALLOW_CODE, consent_for, native_code
from engine.models.folder import CONFIG_NAME, GenaiFolder
from engine.models.graph_facts import graph_files
from engine.models.named_files import NamedFile, named_files
from engine.models.names import TOKENIZER_FILES, TOWER_NAME

_NATIVE_CODE = Finding(
    "model-native-code",
    "The model wants to run its own code",
    f"Its {CONFIG_NAME} tells the runtime to load a library, which could do anything that you can on this computer.",
    "If you trust whoever published the model, allow it with 'dmlchat models allow-code MODEL'. "
    "Otherwise, choose another model.",
    actions=[ALLOW_CODE],
)
_COMPILED = Finding(
    "model-compiled",
    "The model was compiled for another kind of device",
    "Its graph holds compiled code in place of ONNX operators. DML Chat cannot check that code, and has no provider "
    "that runs it.",
    "Use the model's variant for the CPU, DirectML or WebGPU.",
    actions=["variant"],
)
_OUTSIDE_FILE = Finding(
    "model-outside-file",
    "The model uses a file outside its folder",
    "A model that could name any file could read your own files, so DML Chat loads only those in the model's folder.",
    "If you trust the model, put the file itself into its folder, and have the model name it there.",
)
OPTION_LEFT_OUT = Finding(
    "model-option-not-allowed",
    "The model sets an option that is not allowed",
    "Some of the runtime's options write files or load code, so a model may set only those known to be harmless.",
    f"Load it anyway (--force), which leaves the option out. Or remove the option from {CONFIG_NAME}.",
    level="warning",
)
_MOST_NAMED = 5


class UnsafeModelError(UserError):
    """A model's files would act on the computer, so it is not loaded."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(f"{finding.title}. {finding.evidence} {finding.fix}")


def hazards_of(folder: GenaiFolder) -> list[Finding]:
    """Return a finding for each kind of hazard in a model. All but a left-out option are problems."""
    found = [*_code_hazards(folder), *_file_hazards(folder)]
    if keys := folder.vetted.left_out:
        listed = ", ".join(map(shown, keys[:_MOST_NAMED])) + (" and more" if keys[_MOST_NAMED:] else "")
        found.append(replace(OPTION_LEFT_OUT, evidence=f"The model loads only without {listed}."))
    return list({finding.id: finding for finding in reversed(found)}.values())[::-1]


def require_safe(folder: GenaiFolder) -> None:
    """Raise an UnsafeModelError unless the model is safe to load with `GenaiFolder.config_for_runtime`."""
    if problem := next((finding for finding in hazards_of(folder) if finding.level == "problem"), None):
        raise UnsafeModelError(problem)


def require_runnable_from(folder: GenaiFolder, weights_folder: Path) -> None:
    """Raise a UserError unless a copy of the decoder's graph can be loaded from the folder that holds its weights.

    The runtime would look there for the model's other files too, and could find some that were never checked.
    """
    has_other_files = folder.vetted.libraries or len(named_files(folder.vetted.config)) > 1
    if has_other_files and weights_folder != folder.path.resolve():
        raise UserError(
            f"The model in {folder.path} has several parts, and its files are links into a cache, so its graph cannot "
            "be changed for this run. Copy the folder with the files themselves, and add that copy."
        )


def graph_hazards(folder: Path, name: str) -> Iterator[Finding]:
    """Yield what makes the graph `name` in `folder` unsafe to load, or to rewrite."""
    graph = folder / name
    with graph.open("rb") as file:
        is_ort_format = file.read(8)[4:] == b"ORTM" or graph.suffix.lower() == ".ort"
    if is_ort_format:
        yield replace(_COMPILED, evidence=f"{graph} is in ONNX Runtime's own format, and not in ONNX.")
        return
    files = graph_files(graph)
    if files.compiled_for is not None:
        provider = shown(files.compiled_for) or "an unnamed provider"
        yield replace(_COMPILED, evidence=f"{graph} has an EPContext node for {provider}.")
    for location in files.sizes:
        if how := way_out(folder, location, Path(name).parent):
            yield replace(_OUTSIDE_FILE, evidence=f"{graph} keeps weights in {shown(location)}, which {how}.")


def _code_hazards(folder: GenaiFolder) -> Iterator[Finding]:
    try:
        code = native_code(folder)
    except UserError as error:
        fix = "Choose another model. Only a library in the model's own folder can be allowed."
        yield replace(_NATIVE_CODE, evidence=str(error), fix=fix, actions=[])
        return
    if code and (allowed := consent_for(folder.path)) != code:
        named = ", ".join(map(shown, folder.vetted.libraries[:_MOST_NAMED]))
        since = " Its files have changed since you allowed that." if allowed else ""
        yield replace(_NATIVE_CODE, evidence=f"{folder.path / CONFIG_NAME} names the library {named}.{since}")


def _file_hazards(folder: GenaiFolder) -> Iterator[Finding]:
    for name in CONFIG_NAME, *TOKENIZER_FILES:
        if how := way_out(folder.path, name):
            yield replace(_OUTSIDE_FILE, evidence=f"{folder.path / name} {how}.")
    files = named_files(folder.vetted.config)
    if folder.traits.images:  # our own loop loads this graph, whatever the configuration names
        files.append(NamedFile(("model", "vision", "filename"), TOWER_NAME))
    for file in files:
        if how := way_out(folder.path, file.name):
            evidence = f"{folder.path / CONFIG_NAME} names the file {shown(file.name)}, which {how}."
            yield replace(_OUTSIDE_FILE, evidence=evidence)
        elif file.is_graph and (folder.path / file.name).is_file():
            yield from graph_hazards(folder.path, file.name)
