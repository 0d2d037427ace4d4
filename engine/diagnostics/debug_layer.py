"""Download and install DirectML's debug layer, DirectML.Debug.dll, which explains why DirectML rejects a call.

No wheel contains the DLL, and its licence forbids distributing it by itself, so it comes from Microsoft's NuGet
package. DirectML looks for it only beside the loaded DirectML.dll, which is inside the app's own environment.
"""

import contextlib
import importlib.util
import os
import shutil
import sys
import tomllib
import zipfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import resources
from engine.base.errors import UserError
from engine.base.files import replacing, require_space
from engine.case import Layer
from engine.events import Reporter

if sys.platform == "win32":
    from engine.windows.modules import file_version

DEBUG_LAYER_PACKAGE = "Microsoft.AI.DirectML"
DLL_NAME = "DirectML.Debug.dll"
_MEMBER = f"bin/x64-win/{DLL_NAME}"
_DLL_LIMIT_BYTES = 64 * 2**20
GRAPHICS_TOOLS_COMMAND = 'Add-WindowsCapability -Online -Name "Tools.Graphics.DirectX~~~~0.0.1.0"'
_STEPS = {
    "dml-layer": "In Diagnostics, open System and get the DirectML debug layer, or run: dmlchat debug-layer install",
    "d3d12-layer": f"In PowerShell as administrator, run: {GRAPHICS_TOOLS_COMMAND}",
    "dred": "Update to Windows 10 1903 or later.",
    "debugger": "Close any other debugger of the worker, and check whether security software forbids debugging.",
}
_STEPS_FOR_NATIVE_PROGRAMS = {
    "dml-layer": f"Copy {DLL_NAME} from the NuGet package {DEBUG_LAYER_PACKAGE} beside the program's DirectML.dll. "
    "Create the device with DML_CREATE_DEVICE_FLAG_DEBUG, and give it to SessionOptionsAppendExecutionProvider_DML1.",
    "d3d12-layer": f"In PowerShell as administrator, run {GRAPHICS_TOOLS_COMMAND}. Then start dxcpl, add the program "
    "under Edit List, set the debug layer to Force On, and capture it again.",
    "dred": "Before the program creates its device, have it get ID3D12DeviceRemovedExtendedDataSettings from "
    "D3D12GetDebugInterface, and force breadcrumbs and page faults on.",
}
GALLERY = "https://api.nuget.org/v3/index.json"


@dataclass(frozen=True)
class DebugLayerStatus:
    """Which version of the debug layer is installed, if any. It works only if it matches DirectML's version."""

    directml_version: str
    path: Path  # where the layer belongs
    installed_version: str | None

    @property
    def matches(self) -> bool:
        return self.installed_version == self.directml_version

    def __str__(self) -> str:
        if self.matches:
            return f"The DirectML debug layer {self.directml_version} is installed."
        other = f" Version {self.installed_version} is there, which does not match." if self.installed_version else ""
        return f"The debug layer for DirectML {self.directml_version} is not installed.{other}"


def steps(layers: list[Layer]) -> dict[str, str]:
    """Return instructions for getting each debug layer that a run found to be unavailable, by the layer's name."""
    tables = {"not available": _STEPS, "not switched on": _STEPS_FOR_NATIVE_PROGRAMS}
    return {layer.name: tables[layer.state][layer.source] for layer in layers if layer.state in tables}


def debug_layer_status() -> DebugLayerStatus:
    """Compare the installed debug layer with the app's DirectML. Raise a UserError if there is no DirectML."""
    spec = importlib.util.find_spec("onnxruntime")
    folder = Path(spec.origin).parent / "capi" if spec and spec.origin else None
    version = folder and _release(folder / "DirectML.dll")
    if not folder or not version:
        raise UserError("There is no DirectML here, so no debug layer is needed. It exists only on Windows.")
    return DebugLayerStatus(version, folder / DLL_NAME, _release(folder / DLL_NAME))


def spare_layer() -> Path | None:
    """Return the app's own DirectML.Debug.dll if it is installed, which a watched program can borrow."""
    with contextlib.suppress(UserError):
        return status.path if (status := debug_layer_status()).matches else None
    return None


def install_debug_layer(source: Path) -> DebugLayerStatus:
    """Install the debug layer from `source`, which is the DLL itself or the NuGet package that contains it."""
    wanted = debug_layer_status()
    try:
        with replacing(wanted.path) as scratch:
            _extract(source, scratch)
            if (found := _release(scratch)) != wanted.directml_version:
                raise UserError(
                    f"{source.name} has version {found or 'none'}, but DirectML here is {wanted.directml_version}. "
                    f"Choose {_MEMBER} from {DEBUG_LAYER_PACKAGE} {wanted.directml_version}."
                )
    except PermissionError as error:
        raise UserError(f"Cannot write {wanted.path}. Eject the model, or copy the file there yourself.") from error
    return debug_layer_status()


def download_debug_layer(feed: str | None, folder: Path, report: Reporter) -> DebugLayerStatus:
    """Download the NuGet package into `folder`, install the debug layer from it, and delete the package.

    `feed` is the address of a NuGet v3 feed. Without one, the result of `configured_feed` is used.
    """
    import httpx2  # slow to import, and the Diagnostics view opens without it

    from engine.base.download import Download, DownloadProgress, client, fetch  # likewise

    version, feed = debug_layer_status().directml_version, feed or configured_feed()
    known = packages().get(version)
    if not known:
        raise UserError(
            f"We have no hash for DirectML {version}. Download {DEBUG_LAYER_PACKAGE} {version} from the NuGet Gallery, "
            "and choose that file instead."
        )
    name = DEBUG_LAYER_PACKAGE.lower()
    target = folder / f"{name}.{version}.nupkg"
    folder.mkdir(parents=True, exist_ok=True)
    require_space(folder, int(known["size"]), DEBUG_LAYER_PACKAGE)
    try:
        with client() as http:
            index = http.get(feed).raise_for_status().json()
        base = next(item["@id"] for item in index["resources"] if item["@type"] == "PackageBaseAddress/3.0.0")
        wanted = Download(
            f"{base.rstrip('/')}/{name}/{version}/{target.name}", int(known["size"]), str(known["sha256"])
        )
        fetch(wanted, target, DownloadProgress(f"Downloading {DEBUG_LAYER_PACKAGE}", wanted.size, report))
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError, LookupError, TypeError, StopIteration) as error:
        raise UserError(
            f"{feed} did not serve {DEBUG_LAYER_PACKAGE} ({error}). Check that it is a NuGet v3 feed."
        ) from error
    installed = install_debug_layer(target)
    target.unlink()
    return installed


def packages() -> dict[str, dict[str, int | str]]:
    """Return the size and SHA-256 hash of Microsoft's NuGet package for each DirectML version that we know."""
    return tomllib.loads(resources.read_text("debug_layer.toml"))


def configured_feed() -> str:
    """Return the first NuGet v3 feed in the user's NuGet.Config, or else Microsoft's public gallery."""
    try:
        config = ElementTree.parse(Path(os.environ.get("APPDATA", ""), "NuGet", "NuGet.Config"))
    except (OSError, ElementTree.ParseError):
        return GALLERY
    sources = (source.get("value", "") for source in config.iterfind("packageSources/add"))
    return next((source for source in sources if source.endswith("index.json")), GALLERY)


def _extract(source: Path, target: Path) -> None:
    if not zipfile.is_zipfile(source):
        shutil.copyfile(source, target)
        return
    try:
        with zipfile.ZipFile(source) as package, package.open(_MEMBER) as member:
            target.write_bytes(member.read(_DLL_LIMIT_BYTES))
    except (KeyError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{source.name} has no readable {_MEMBER}. Choose the {DEBUG_LAYER_PACKAGE} package."
        ) from error


def _release(path: Path) -> str | None:
    """Return the first three parts of a DLL's file version, or None if it has none or this is not Windows.

    Versions are compared instead of hashes, because the wheel's DirectML.dll is not byte for byte the NuGet package's.
    """
    version = None
    if sys.platform == "win32":
        version = file_version(str(path))
    return version and version.rpartition(".")[0]
