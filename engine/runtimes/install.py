"""Install a release of the runtime with uv. Only wheels are used, so no package's code runs during installation."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version
from uv import find_uv_bin

from engine.base.background import in_thread
from engine.base.errors import UserError
from engine.base.files import publish, rename, write_json
from engine.events import Progress, Reporter
from engine.runtimes.releases import BARE, Release, known_releases, package_variants, parse_release
from engine.runtimes.store import ENTRY_NAME, THIS_PYTHON, Runtime, RuntimeEntry, RuntimeStore

OLD_PYTHON = "3.12"  # it has wheels for every release
_NO_WHEEL_FOR_PYTHON = re.compile(r"Python (ABI|implementation|version) tag")
_UNRESOLVED = "No solution found"
_THREE_NUMBERS = re.compile(r"\d+\.\d+\.\d+")
_LOOKING = "Looking for releases"
_WHEELS_ONLY = "--only-binary", ":all:"
_POLL_S = 0.2


class InstallError(UserError):
    """This release cannot be installed on this computer, although another release might be."""


class NeedsPythonError(InstallError):
    """This release has no wheel for the app's Python. It can be installed if the user agrees to fetch an older one."""


async def ensure_runtime(store: RuntimeStore, name: str, report: Reporter, *, fetch_python: bool = False) -> Runtime:
    """Return a release of the runtime, installing it first unless it is there."""
    return await in_thread(
        lambda report: store.get(name) or install_runtime(store, name, report, fetch_python=fetch_python), report
    )


def install_runtime(store: RuntimeStore, name: str, report: Reporter, *, fetch_python: bool = False) -> Runtime:
    """Install a release into `store`, unless it is there, and return it. This blocks, so call it on a thread.

    A release without a wheel for this Python gets an older one, which is downloaded only if `fetch_python` allows it.
    """
    if runtime := store.get(name):
        return runtime
    release, home = parse_release(name), store.home_of(name)
    with store.staging.job(home.name, report) as job:
        if runtime := store.get(name):  # another process was quicker
            return runtime
        uv = Uv(store.root, report, f"Installing the runtime {release}", job.work / "cache")
        site, python = job.work / "new" / "site", None
        command = ["pip", "install", "--no-deps", *_WHEELS_ONLY, "--target", str(site), *release.requirements()]
        failure = uv.run(*command, "--python", sys.executable)[1]
        if failure and _NO_WHEEL_FOR_PYTHON.search(failure) and THIS_PYTHON != OLD_PYTHON:
            python = _old_python(uv, release, fetch_python)
            failure = uv.run(*command, "--python", python)[1]
        if failure:
            raise _explained(f"The runtime {release}", failure)
        packages = {str(canonicalize_name(d.name)): d.version for d in metadata.distributions(path=[str(site)])}
        entry = RuntimeEntry(packages=packages, python=python, python_version=OLD_PYTHON if python else THIS_PYTHON)
        write_json(site.parent / ENTRY_NAME, entry)
        if home.exists():  # damaged, or for a Python that is gone
            rename(home, job.work / "old")
        publish(site.parent, home)
    return store.find(name)


def releases_between(store: RuntimeStore, first: Release, last: Release, report: Reporter) -> list[Release]:
    """Return the releases from `first` to `last`, both included, in that order even if `first` is the newer.

    GenAI's come from resources/releases.toml, and the package index is asked only about newer ones.
    """
    low, high = sorted((first, last), key=lambda release: release.number)
    known = [low] if first.package_variant == BARE else known_releases(first.package_variant)
    newer = versions_between(Uv(store.root, report, _LOOKING), first.package, known[-1].version, high.version)
    known += [Release(version, first.package_variant) for version in newer if _THREE_NUMBERS.fullmatch(version)]
    span = [low, *(release for release in known if low.number < release.number < high.number), high]
    return span if low is first else span[::-1]


def versions_between(uv: "Uv", package: str, low: str, high: str, python: str = sys.executable) -> list[str]:
    """Return the versions of a package that lie between two others and have a wheel for `python`, oldest first."""
    found, options = [low], ["--no-deps", *_WHEELS_ONLY, "--resolution", "lowest", "--python", python]
    while Version(found[-1]) < Version(high):
        listing, failure = uv.run("pip", "compile", "-", *options, stdin=f"{package}>{found[-1]}")
        if failure and _UNRESOLVED not in failure:
            raise _explained(f"The list of the releases of {package}", failure)
        if not (match := re.search(r"^[\w.-]+==(\S+)", listing, re.MULTILINE)):
            break
        found.append(match[1])
    return [version for version in found[1:] if Version(version) < Version(high)]


def install_beside(uv: "Uv", package: str, version: str, python: str, site: Path) -> None:
    """Install any package's release into the folder `site`, with what it needs, for a script to import from there.

    A release of the runtime gets the ONNX Runtime and the numpy of its time.
    """
    wanted = [f"{package}=={version}"]
    for name, variant in package_variants().items():
        if package == variant.genai:
            wanted = ["--no-deps", *Release(version, name).requirements()]
    if package.startswith("onnxruntime") and "genai" not in package and version.startswith("1."):
        wanted = ["--no-deps", f"{package}=={version}", Release(version, BARE).requirements()[-1]]
    options = [*_WHEELS_ONLY, "--target", str(site), "--python", python]
    if failure := uv.run("pip", "install", *options, *wanted)[1]:
        raise _explained(f"{package} {version}", failure)


class Uv:
    """Runs the uv package manager in the folder `root`, and reports `label` as progress while it works."""

    def __init__(self, root: Path, report: Reporter, label: str, cache: Path | None = None) -> None:
        """uv keeps no cache but `cache`, which is in the folder of a job, and so is swept even after a kill."""
        self._root, self._report, self._label = root, report, label
        self._cache_options = ["--cache-dir", str(cache)] if cache else ["--no-cache"]
        root.mkdir(parents=True, exist_ok=True)

    def run(self, *arguments: str, stdin: str = "") -> tuple[str, str | None]:
        """Run uv, and return its output and its error text, which is None if it succeeded.

        The reporter is called regularly, and cancels the work by raising an exception, which kills uv.
        """
        self._report(Progress(self._label))
        # The user's own uv settings, such as a mirror, apply.
        command = [find_uv_bin(), *self._cache_options, "--no-progress", "--color", "never", *arguments]
        environment = {"UV_SYSTEM_CERTS": "1", **os.environ, "UV_PYTHON_INSTALL_DIR": str(self._root / ".python")}
        with subprocess.Popen(
            command,
            cwd=self._root,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process:
            pending: str | None = stdin
            try:
                while True:
                    try:
                        output, errors = process.communicate(pending, _POLL_S)
                        return output, " ".join(errors.split()) or "uv failed" if process.returncode else None
                    except subprocess.TimeoutExpired:
                        pending = None
                        self._report(Progress(self._label))
            finally:
                process.kill()


def _old_python(uv: Uv, release: Release, may_fetch: bool) -> str:
    """Return the path of an older Python for a release that needs one, downloading it if `may_fetch` allows."""
    wanted = f"cpython-{OLD_PYTHON}" + ("-windows-x86_64" if sys.platform == "win32" else "")
    find = ("python", "find", "--system", "--no-project", "--no-python-downloads", wanted)
    path, missing = uv.run(*find)
    if missing and not may_fetch:
        raise NeedsPythonError(
            f"The runtime {release} has no build for Python {THIS_PYTHON}. Install Python {OLD_PYTHON}, or let DML "
            f"Chat fetch one for itself, in the Lab's Runtimes tab or with: "
            f"dmlchat runtimes add {release} --fetch-python"
        )
    if missing:
        if failure := uv.run("python", "install", "--no-bin", "--no-registry", wanted)[1]:
            raise UserError(f"Python {OLD_PYTHON} could not be fetched. Install it from python.org. uv said: {failure}")
        path = uv.run(*find)[0]
    return path.strip()


def _explained(what: str, failure: str) -> UserError:
    if _UNRESOLVED in failure:
        reason = failure.partition("Because")[2].partition(", we can conclude")[0] or f" {failure}"
        return InstallError(f"{what} cannot be installed here:{reason[:400]}. Choose another release.")
    return UserError(
        f"{what} could not be fetched. Check the connection and the free disk space; UV_DEFAULT_INDEX "
        f"names a mirror. uv said: {failure[-500:]}"
    )
