"""Find and remove the releases of the runtime that are installed beside the app's own. Each has a folder:

NAME/runtime.json    a RuntimeEntry, which says what is installed and for which Python
NAME/site/           the release's packages
"""

import contextlib
import dataclasses
import functools
import sys
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from engine.base.errors import TooNewError, UsageError, UserError
from engine.base.files import delete
from engine.base.formats import JsonFormat
from engine.base.staging import Staging, set_aside

RUNTIME_VERSION = 1
ENTRY_NAME = "runtime.json"
OWN_NAME = "own"
WINML_NAME = "winml-0.18.0"  # the release of Windows ML that can stand in for the app's own in every way
_REFUSE_UNKNOWN_OPTIONS = tuple(f"0.{minor}." for minor in range(11))  # how GenAI's versions before 0.11 begin
THIS_PYTHON = "{}.{}".format(*sys.version_info)


class RuntimeEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of runtime.json: the version of each installed package, and the Python that they are for."""

    version: int = RUNTIME_VERSION
    packages: dict[str, str]
    python_version: str
    python: str | None = None  # the interpreter's path, if the release cannot run on the app's Python


_ENTRY_FORMAT = JsonFormat(RuntimeEntry, RUNTIME_VERSION)


@dataclass(frozen=True)
class Runtime:
    """An installed release that a worker can run on. `site` holds its packages, and is None for the app's own."""

    name: str
    site: Path | None = None
    python: str = sys.executable
    packages: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def onnxruntime(self) -> str | None:
        """The version of its ONNX Runtime package, or None if this GenAI release bundles ONNX Runtime."""
        found = (v for name, v in self.packages.items() if name.startswith("onnxruntime") and "genai" not in name)
        return next(found, None)

    @property
    def is_limited(self) -> bool:
        """Whether it is there only to be tested: it gets no plug-in and no grammar, and `auto` means GenAI on it."""
        return self.site is not None and self.name != WINML_NAME

    @property
    def has_genai(self) -> bool:
        return self.site is None or any("genai" in name for name in self.packages)

    @property
    def bare_name(self) -> str:
        """The name of its ONNX Runtime alone, which is all that a bare graph runs on."""
        return f"ort-{self.onnxruntime}" if self.onnxruntime else self.name

    @property
    def takes_any_session_option(self) -> bool:
        """Whether its GenAI passes on the session options that it does not know. Older releases refuse them."""
        genai = next((version for name, version in self.packages.items() if "genai" in name), "")
        return not genai.startswith(_REFUSE_UNKNOWN_OPTIONS)

    def require_genai(self) -> None:
        if not self.has_genai:
            raise UserError(f"{self.name} is ONNX Runtime alone, which cannot chat. Choose a release of GenAI.")


@functools.cache
def own_runtime() -> Runtime:
    """Return the runtime in the app's own environment. Its name is its GenAI version."""
    from importlib import metadata  # slow to import, and the window starts without it

    packages = {}
    for name in ("onnxruntime-genai-directml", "onnxruntime-genai", "onnxruntime-directml", "onnxruntime"):
        if distribution := next(iter(metadata.distributions(name=name)), None):
            packages[name] = distribution.version
    return Runtime(next((v for name, v in packages.items() if "genai" in name), OWN_NAME), packages=packages)


def is_own(name: str | None) -> bool:
    """Return whether a name means the app's own runtime, as None, "own" and its versions all do."""
    return name in (None, OWN_NAME) or name in (own_runtime().name, own_runtime().bare_name)


def is_current(name: str | None) -> bool:
    """Return whether a name means a release with all features: the app's own, or its counterpart in Windows ML."""
    return name == WINML_NAME or is_own(name)


class RuntimeStore:
    """The folder of installed releases. Its look-ups also know the app's own runtime, which is not in it."""

    def __init__(self, root: Path) -> None:
        self.root, self.staging = root, Staging.at(root)

    def installed(self) -> list[Runtime]:
        """Return the usable releases other than the app's own, by package variant and then oldest first."""
        from engine.runtimes.releases import parse_release  # slow to import, and the window starts without it

        found = {}
        for path in self.root.glob(f"[!.]*/{ENTRY_NAME}"):
            try:
                release, runtime = parse_release(path.parent.name), self.get(path.parent.name)
            except UserError:
                continue  # the user gets the error on trying to use this release
            if runtime and runtime.site:
                found[release.package_variant, release.number, runtime.name] = runtime
        return [found[key] for key in sorted(found)]

    def get(self, name: str | None) -> Runtime | None:
        """Return the named release, or None if it is not installed or the Python that it needs is gone."""
        if name in (None, OWN_NAME, own_runtime().name):
            return own_runtime()
        home = self.home_of(str(name))
        if is_own(home.name):
            return dataclasses.replace(own_runtime(), name=home.name)
        try:
            entry = _ENTRY_FORMAT.read(home / ENTRY_NAME)
        except TooNewError:
            raise
        except (UserError, FileNotFoundError):
            return None
        usable = Path(entry.python).exists() if entry.python else entry.python_version == THIS_PYTHON
        return Runtime(home.name, home / "site", entry.python or sys.executable, entry.packages) if usable else None

    def has(self, name: str | None) -> bool:
        with contextlib.suppress(UsageError):  # such as the name of another platform's package variant
            return self.get(name) is not None
        return False

    def find(self, name: str | None) -> Runtime:
        """Return the named release, or raise a UserError that says how to install it."""
        if runtime := self.get(name):
            return runtime
        raise UserError(
            f"The runtime {name} is not installed. Add it in the Lab's Runtimes tab, or with: "
            f"dmlchat runtimes add {name}"
        )

    def remove(self, name: str) -> str:
        """Delete an installed release, and return its canonical name."""
        if name == OWN_NAME or (home := self.home_of(name)).name == own_runtime().name:
            raise UserError(f"{own_runtime().name} is the app's own runtime, which stays. Remove another one.")
        if not home.is_dir():
            raise UserError(f"The runtime {name} is not installed. 'dmlchat runtimes list' shows those that are.")
        try:
            delete(set_aside(home))
        except PermissionError as error:
            raise UserError(f"The runtime {name} is in use. Eject the model, then try again.") from error
        return home.name

    def home_of(self, name: str) -> Path:
        """Return the folder for a release, whether or not it is installed. A bad name raises a UsageError."""
        from engine.runtimes.releases import parse_release  # slow to import, and the window starts without it

        return self.root / str(parse_release(name))
