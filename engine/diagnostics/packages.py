"""Find the runtime's Python packages, installed here or listed in a log, and tell whether they conflict."""

import base64
import hashlib
import itertools
import re
from collections.abc import Iterator
from importlib import metadata

from packaging.utils import canonicalize_name

from engine.base.log_search import compile_linear

_PREFIXES = ("onnxruntime", "ort-nightly")
# The builds that unpack into the folder `onnxruntime`. Any other package with such a name is an add-on.
_VARIANTS = {"", "gpu", "directml", "windowsml", "openvino", "qnn", "rocm", "migraphx", "webgpu", "vitisai", "cann"}
_VARIANTS |= {"training", "training-cpu", "silicon", "coreml", "azure", "dnnl", "noopenmp", "gpu-tensorrt", "trt-rtx"}
# A row of pip list, pip freeze, conda list or poetry show, perhaps quoted or in a table. A row of a requirements file
# that ends in a condition is told by its semicolon.
_LISTED = (
    r"(?m)^[ \t>|*`-]*(?:Packages[ |`]+)?((?:onnxruntime|ort[-_]nightly)[\w-]*|numpy)(?:[ \t]*==?[ \t]*|[ \t|`]+)"
    r"(\d+\.\d[\w.+]*)( *;)?"
)
# A list that lost its line breaks when it was pasted. Prose seldom has three names with versions in a row.
_ON_ONE_LINE = r"(?:[a-z][\w.-]*(?:==| +)\d+\.\d[\w.+]* +){2,}[a-z][\w.-]*(?:==| +)\d+\.\d[\w.+]*"
# A row of `dotnet list package`, whose last version is the resolved one, or of a project file; and a key of deps.json.
_NUGET_ROW = (
    r"(Microsoft\.ML\.OnnxRuntime[\w.]*)(?:\" +version=\"\[?|\">\s*<Version>"
    r"|[ \t|`]+(?:\(A\) +)?(?:\[?\d[\w.*-]*(?:, \))? +)?)"
    r"(\d+\.\d[\w.-]*)|\"(Microsoft\.ML\.OnnxRuntime[\w.]*)/(\d+\.\d[\w.-]*)\""
)
_NUGET = {"": "onnxruntime", ".directml": "onnxruntime-directml", ".gpu": "onnxruntime-gpu", ".qnn": "onnxruntime-qnn"}
_NUGET |= {
    "genai": "onnxruntime-genai",
    **{f"genai.{each}": f"onnxruntime-genai-{each}" for each in ("directml", "cuda", "winml")},
}
# The fact that packages are being judged by themselves, and not as the possible cause of one failure.
LISTED = {"judging-packages": ""}
_SELF_CONTAINED = ("0.0.", "0.1.", "0.2.", "0.3.")
_MOST_ROWS, _LONGEST_ROW = 1000, 300
_NATIVE = re.compile(r"\.(dll|pyd|dylib|so(\.[\d.]{1,20}+)?)$")


def installed(path: list[str] | None = None) -> dict[str, metadata.Distribution]:
    """Return the runtime's packages by name: those in the folders of `path`, or else those in the app's environment."""
    return {name: each for name, each in _distributions(path).items() if name.startswith(_PREFIXES)}


def everything(path: list[str]) -> dict[str, str]:
    """Return the version of every package in the folders of `path`."""
    return {name: each.version or "" for name, each in _distributions(path).items()}


def _distributions(path: list[str] | None) -> dict[str, metadata.Distribution]:
    found = list(metadata.distributions() if path is None else metadata.distributions(path=path))
    # The list is reversed so that, if two packages have the same name, the dict keeps the one that Python imports.
    named = {str(canonicalize_name(each.name or "")): each for each in reversed(found)}
    return {name: named[name] for name in sorted(named) if name}


def listed_in(log: bytes) -> dict[str, str]:
    """Return the version of each runtime package, and of numpy, in a log's list of Python packages."""

    def matches(source: str) -> Iterator[re.Match[bytes]]:
        return itertools.islice(compile_linear(source).finditer(log), _MOST_ROWS)

    rows = [(row[1], row[2]) for row in matches(_LISTED) if not row[3] and len(row[0]) < _LONGEST_ROW]
    for run in matches(_ON_ONE_LINE):
        words = run[0][: 100 * _LONGEST_ROW].replace(b"==", b" ").split()
        rows += zip(words[::2], words[1::2], strict=False)
    named = {str(canonicalize_name(name.decode())): version.decode() for name, version in rows}
    return {name: version for name, version in named.items() if name.startswith(_PREFIXES) or name == "numpy"}


def nuget_in(log: bytes) -> dict[str, str]:
    """Return the runtime's NuGet packages in a list, a project file or a deps.json, with their versions."""
    rows = itertools.islice(compile_linear(_NUGET_ROW).finditer(log), _MOST_ROWS)
    found = ((row[1] or row[3], row[2] or row[4]) for row in rows if len(row[0]) < _LONGEST_ROW)
    return {name.decode(): version.decode() for name, version in found if as_wheel(name.decode())}


def as_wheel(nuget: str) -> str | None:
    """Return the name of the Python package that is the same build as a NuGet package, or None for an add-on."""
    return _NUGET.get(nuget.lower().removeprefix("microsoft.ml.onnxruntime"))


def nuget_facts(nuget: dict[str, str]) -> dict[str, str]:
    """Do as `facts` for NuGet packages."""
    wheels = {str(as_wheel(name)): name for name in nuget}
    found = {f"{wheel} {nuget[name]}": f"{name} {nuget[name]} is referenced." for wheel, name in wheels.items()}
    if names := [wheels[wheel] for wheel in clashes({wheel: nuget[name] for wheel, name in wheels.items()})]:
        found["mixed-nuget"] = f"Referenced together: {', '.join(f'{name} {nuget[name]}' for name in names)}."
    return found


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
