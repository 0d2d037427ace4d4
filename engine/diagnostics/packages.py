"""Find the runtime's Python packages, installed here or listed in a log, and tell whether they conflict."""

import base64
import hashlib
import itertools
import re
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from engine.base.log_search import compile_linear

_PREFIXES = ("onnxruntime", "ort-nightly")
# The builds that unpack into the folder `onnxruntime`. Any other package with such a name is an add-on.
_VARIANTS = {"", "gpu", "directml", "windowsml", "openvino", "qnn", "rocm", "migraphx", "webgpu", "vitisai", "cann"}
_VARIANTS |= {"training", "training-cpu", "silicon", "coreml", "azure", "dnnl", "noopenmp", "gpu-tensorrt", "trt-rtx"}
# A row of pip list, pip freeze, conda list or poetry show, perhaps quoted or in a table. A row of a requirements file
# that ends in a condition is told by its semicolon.
_LISTED = r"(?m)^[ \t>|*-]*((?:onnxruntime|ort[-_]nightly)[\w-]*)(?:[ \t]*==?[ \t]*|[ \t|]+)(\d+\.\d[\w.+]*)( *;)?"
_SELF_CONTAINED = ("0.0.", "0.1.", "0.2.", "0.3.")
_MOST_ROWS, _LONGEST_ROW = 1000, 300
_NATIVE = re.compile(r"\.(dll|pyd|dylib|so(\.[\d.]{1,20}+)?)$")


def installed(site: Path | None = None) -> dict[str, metadata.Distribution]:
    """Return the runtime's packages by name: those in the folder `site`, or else those in the app's environment."""
    distributions = metadata.distributions(path=[str(site)]) if site else metadata.distributions()
    found = (
        (canonicalize_name(distribution.name or ""), distribution) for distribution in reversed(list(distributions))
    )
    # The list is reversed so that, if two packages have the same name, the dict keeps the one that Python imports.
    return dict(sorted(((name, d) for name, d in found if name.startswith(_PREFIXES)), key=lambda pair: pair[0]))


def listed_in(log: bytes) -> dict[str, str]:
    """Return the version of each runtime package that a log lists, as in the output of `pip list`."""
    rows = itertools.islice(compile_linear(_LISTED).finditer(log), _MOST_ROWS)
    return {
        canonicalize_name(row[1].decode()): row[2].decode() for row in rows if not row[3] and len(row[0]) < _LONGEST_ROW
    }


def family(name: str, version: str) -> str | None:
    """Return "genai" or "runtime" for a package, or None for an add-on.

    The packages of one family unpack into the same folder, so installing two of them overwrites files.
    """
    if name.startswith("onnxruntime-genai"):
        return "genai"
    variant = name.removeprefix("onnxruntime").removeprefix("ort-nightly").removeprefix("-")
    is_plugin = variant == "qnn" and not version.startswith("1.")  # from 2.0, it needs an ONNX Runtime beside it
    return "runtime" if variant in _VARIANTS and not is_plugin else None


def clashes(versions: dict[str, str]) -> list[str]:
    """Given packages and their versions, return the names of those that cannot be installed together."""
    families = {
        kind: [name for name in versions if family(name, versions[name]) == kind] for kind in ("genai", "runtime")
    }
    names = [name for members in families.values() if len(members) > 1 for name in members]
    directml, others = "onnxruntime-genai-directml", [name for name in families["runtime"] if "directml" not in name]
    # From 0.4.0 on, GenAI's DirectML package has no ONNX Runtime of its own, and loads whichever one is installed.
    if not names and others and directml in versions and not versions[directml].startswith(_SELF_CONTAINED):
        return [directml, *others]
    return names


def facts(versions: dict[str, str]) -> dict[str, str]:
    """Return the facts about these packages that the match rules of engine.known_issues can require."""
    found = {f"{name} {version}": f"{name} {version} is installed." for name, version in versions.items()}
    if names := clashes(versions):
        found["mixed-flavours"] = f"Installed together: {', '.join(f'{name} {versions[name]}' for name in names)}."
    return found


def altered_files(distribution: metadata.Distribution) -> list[str]:
    """Return the package's native libraries that are missing, or whose hash differs from the one in its RECORD."""
    altered = []
    for row in (distribution.read_text("RECORD") or "").splitlines():  # .files would hide the missing ones
        name, _, rest = row.partition(",")
        algorithm, _, expected = rest.partition(",")[0].partition("=")
        if expected and _NATIVE.search(name):
            try:
                with open(str(distribution.locate_file(name)), "rb") as file:  # noqa: PTH123
                    digest = hashlib.file_digest(file, algorithm).digest()
            except FileNotFoundError:
                digest = b""
            if base64.urlsafe_b64encode(digest).decode().rstrip("=") != expected:
                altered.append(name)
    return altered
