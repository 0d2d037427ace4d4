"""The installed releases, one folder each:

NAME/runtime.json    the entry
NAME/site/           its packages
"""

import contextlib
import functools
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from engine.base.errors import TooNewError, UsageError, UserError
from engine.base.formats import JsonFormat

RUNTIME_VERSION = 1
ENTRY_NAME = "runtime.json"
OWN_NAME = "own"
THIS_PYTHON = "{}.{}".format(*sys.version_info)


class RuntimeEntry(msgspec.Struct, frozen=True, kw_only=True):
    version: int = RUNTIME_VERSION
    packages: dict[str, str]
    python_version: str
    python: str | None = None  # where it is not the app's own


_ENTRY_FORMAT = JsonFormat(RuntimeEntry, RUNTIME_VERSION)


@dataclass(frozen=True)
class Runtime:
    """Without a `site`, this is the app's own."""

    name: str
    site: Path | None = None
    python: str = sys.executable
    packages: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def onnxruntime(self) -> str | None:
        """None where the release bundles it."""
        found = (v for name, v in self.packages.items() if name.startswith("onnxruntime") and "genai" not in name)
        return next(found, None)


@functools.cache
def own_runtime() -> Runtime:
    from importlib import metadata

    packages = {}
    for name in ("onnxruntime-genai-directml", "onnxruntime-genai", "onnxruntime-directml", "onnxruntime"):
        if distribution := next(iter(metadata.distributions(name=name)), None):
            packages[name] = distribution.version
    return Runtime(next((v for name, v in packages.items() if "genai" in name), OWN_NAME), packages=packages)


def is_own(name: str | None) -> bool:
    return name in (None, OWN_NAME) or name == own_runtime().name


class RuntimeStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def installed(self) -> list[Runtime]:
        """Those beside the app's own, oldest first."""
        from engine.runtimes.releases import parse_release

        found = {}
        for path in self.root.glob(f"[!.]*/{ENTRY_NAME}"):
            try:
                release, runtime = parse_release(path.parent.name), self.get(path.parent.name)
            except UserError:
                continue  # using it says what is wrong
            if runtime and runtime.site:
                found[release.package_variant, release.number, runtime.name] = runtime
        return [found[key] for key in sorted(found)]

    def get(self, name: str | None) -> Runtime | None:
        """None if it has to be installed, or installed again because its Python is gone."""
        if is_own(name):
            return own_runtime()
        home = self.home_of(str(name))
        if home.name == own_runtime().name:
            return own_runtime()
        try:
            entry = _ENTRY_FORMAT.read(home / ENTRY_NAME)
        except TooNewError:
            raise
        except (UserError, FileNotFoundError):
            return None
        usable = Path(entry.python).exists() if entry.python else entry.python_version == THIS_PYTHON
        return Runtime(home.name, home / "site", entry.python or sys.executable, entry.packages) if usable else None

    def has(self, name: str | None) -> bool:
        with contextlib.suppress(UsageError):  # as for another platform's flavour
            return self.get(name) is not None
        return False

    def find(self, name: str | None) -> Runtime:
        if runtime := self.get(name):
            return runtime
        raise UserError(
            f"The runtime {name} is not installed. Add it in the Lab's Runtimes tab, or with: "
            f"dmlchat runtimes add {name}"
        )

    def remove(self, name: str) -> str:
        if name == OWN_NAME or (home := self.home_of(name)).name == own_runtime().name:
            raise UserError(f"{own_runtime().name} is the app's own runtime, which stays. Remove another one.")
        if not home.is_dir():
            raise UserError(f"The runtime {name} is not installed. 'dmlchat runtimes list' shows those that are.")
        # On Windows the rename fails while a worker uses it, and then nothing is lost.
        with tempfile.TemporaryDirectory(prefix=".removed-", dir=self.root, ignore_cleanup_errors=True) as bin_:
            try:
                home.rename(Path(bin_, "runtime"))
            except PermissionError as error:
                raise UserError(f"The runtime {name} is in use. Eject the model, then try again.") from error
        return home.name

    def home_of(self, name: str) -> Path:
        from engine.runtimes.releases import parse_release

        return self.root / str(parse_release(name))
