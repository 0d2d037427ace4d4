"""Find in a text the module in which a program crashed, and say whose module that is."""

import re
from pathlib import PureWindowsPath

import msgspec

from engine.base.log_search import compile_linear
from engine.diagnostics.compatibility import judge

_NAME, _VERSION = r"([\w.+-]+)", r"(\d+\.\d+\.\d+\.\d+)"
_DATA = r"<Data[^>]*>{}</Data>\s*".format
_SPELLINGS = (
    rf"Faulting module(?: name:)? {_NAME}(?:, version:? {_VERSION})?",
    # The same entry of the event log in any language: the program, and then the module, each with its version.
    rf"\.exe, ?[^\d,\n]+[\d.]+, ?[^\n:]+: ?0x[0-9a-f]+\s+[^\n:]+: ?{_NAME}, ?[^\d,\n]+{_VERSION}",
    _DATA(r"[^<]+\.exe") + _DATA(r"[\d.]+") + _DATA("[0-9a-f]+") + _DATA(_NAME) + _DATA(_VERSION),
    r"0x[0-9A-F]{8} at ([\w.-]+)\+0x()",  # as in our own reports
)
_RUNTIME = re.compile(
    r"(lib)?onnxruntime|directml|d3d12|dxcore|(microsoft|windows)\.ai\.machinelearning", re.IGNORECASE
)
_DRIVERS = {
    "NVIDIA": r"nv(wgf|ldumd|d3dum|oglv|cuda|gpucomp|dxgdmal|lddmkm|rtum|api)",
    "AMD": r"amd(xc|xx|ihk|kmdag|vlk|cc)|ati(dxx|umd|cfx|o6axx)",
    "Intel": r"igd|igc(\d|-)|igxe|igvk|intelcontrollib",
    "Qualcomm": r"qc(dx|vk|gpu)",
}
# These raise exceptions, and copy and free memory, for whoever calls them.
_SYSTEM = re.compile(
    r"(ntdll|kernelbase|kernel32|ucrtbased?|msvcrt|coreclr|clr|msvcp140\w*|vcruntime140\w*|python3\d*)\.dll|unknown",
    re.IGNORECASE,
)


class FaultingModule(msgspec.Struct, frozen=True):
    name: str
    version: str | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.version}" if self.version else self.name

    def facts(self) -> dict[str, str]:
        """Return what a crash in this module means, as facts for engine.known_issues to match."""
        evidence = f"The faulting module is {self}"
        if vendor := next((name for name, source in _DRIVERS.items() if re.match(source, self.name.lower())), None):
            return {"fault-in-driver": f"{evidence}, which is part of {vendor}'s driver."}
        if self.name.lower() == "msvcp140.dll" and judge(self.name, self.version).verdict == "known bad":
            return {"fault-in-old-vc-runtime": f"{evidence}."}
        if _RUNTIME.match(self.name):
            return {"fault-in-runtime": f"{evidence}.", **self.release_facts(f"{evidence}.")}
        return {"fault-in-system" if _SYSTEM.fullmatch(self.name) else "fault-elsewhere": f"{evidence}."}

    def release_facts(self, evidence: str) -> dict[str, str]:
        """Return the fact that names a release of GenAI, if this is its DLL, taking it for the DirectML variant."""
        is_genai = self.name.lower() == "onnxruntime-genai.dll" and self.version
        return {f"onnxruntime-genai-directml {str(self.version).rpartition('.')[0]}": evidence} if is_genai else {}


def loaded_release_facts(libraries: dict[str, str | None]) -> dict[str, str]:
    """Return the fact that names the release of GenAI among the loaded `libraries`, which are versions by path."""
    facts: dict[str, str] = {}
    for path, version in libraries.items():
        module = FaultingModule(PureWindowsPath(path).name, version)
        facts |= module.release_facts(f"{module} is loaded.")
    return facts


def faulting_module_in(log: bytes) -> FaultingModule | None:
    """Return the faulting module of an entry from Windows' event log, as text or as XML, or of one of our reports."""
    for source in _SPELLINGS:
        if (match := compile_linear(source).search(log)) and (b"." in match[1] or match[1].lower() == b"unknown"):
            name = match[1][:200].decode().removesuffix("_unloaded")
            return FaultingModule(name, match[2][:50].decode() if match[2] else None)
    return None


def culprit_in(stack: list[str], libraries: dict[str, str | None]) -> FaultingModule | None:
    """Return the innermost module of a native stack that is no system library, or else the innermost of all."""
    versions = {PureWindowsPath(path).name.lower(): version for path, version in libraries.items()}
    modules = [
        FaultingModule(name, versions.get(name.lower())) for frame in stack if (name := frame.rpartition("+")[0])
    ]
    return next((each for each in modules if "fault-in-system" not in each.facts()), modules[0] if modules else None)
