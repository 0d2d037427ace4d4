"""Name a release of the runtime, and say which packages make it up.

A name can come from a stranger's report, so it holds only version numbers and one of our flavours, never a package.
"""

import functools
import re
import sys
import tomllib
from dataclasses import dataclass

import msgspec
from packaging.version import Version

import resources
from engine.base.errors import UsageError

PACKAGE_VARIANTS = ("directml", "winml") if sys.platform == "win32" else ("cpu",)  # the first is the app's own
_VERSION = r"\d{1,3}\.\d{1,3}\.\d{1,3}"
_NAME = re.compile(rf"(?:(winml)-)?v?({_VERSION}(?:rc\d)?)(?:\+ort({_VERSION}(?:\.\d{{1,12}})?))?", re.ASCII)
_NUMPY_2_FROM = Version("0.5.0")


class PackageVariant(msgspec.Struct):
    genai: str
    onnxruntime: str
    releases: dict[str, str]


@functools.cache
def package_variants() -> dict[str, PackageVariant]:
    return msgspec.convert(tomllib.loads(resources.read_text("releases.toml")), dict[str, PackageVariant])


@dataclass(frozen=True)
class Release:
    version: str
    package_variant: str = PACKAGE_VARIANTS[0]
    onnxruntime: str | None = None  # instead of the one that belongs to it

    def __str__(self) -> str:
        prefix = "" if self.package_variant == PACKAGE_VARIANTS[0] else f"{self.package_variant}-"
        return prefix + self.version + (f"+ort{self.onnxruntime}" if self.onnxruntime else "")

    @property
    def number(self) -> Version:
        return Version(self.version)

    @property
    def bundles_onnxruntime(self) -> bool:
        return self.number.release < (0, 4)

    def requirements(self) -> list[str]:
        """All that is installed. Their own lists are ignored: some name versions that do not exist."""
        package_variant = package_variants()[self.package_variant]
        final = package_variant.releases.get(self.number.base_version)
        pinned = self.onnxruntime or final  # a release that is newer than our table gets the newest
        onnxruntime = (
            [] if self.bundles_onnxruntime else [package_variant.onnxruntime + (f"=={pinned}" if pinned else "")]
        )
        numpy = "numpy" if self.number >= _NUMPY_2_FROM else "numpy<2"
        return [f"{package_variant.genai}=={self.version}", *onnxruntime, numpy]


def parse_release(name: str) -> Release:
    match = _NAME.fullmatch(name.strip())
    if not match:
        example = (
            "0.13.1, winml-0.18.0 or 0.5.1+ort1.20.1" if "winml" in PACKAGE_VARIANTS else "0.13.1 or 0.5.1+ort1.20.1"
        )
        raise UsageError(f"'{name[:60]}' is not a release of the runtime. Write it like {example}.")
    release = Release(str(Version(match[2])), match[1] or PACKAGE_VARIANTS[0], match[3])
    if release.package_variant not in PACKAGE_VARIANTS:
        raise UsageError(f"The {release.package_variant} flavour exists only for Windows. Use {release.version} here.")
    if release.number.release < (0, 3):
        raise UsageError(f"{release.version} is too old: the worker drives the releases from 0.3.0 on.")
    return release


def known_releases(package_variant: str = PACKAGE_VARIANTS[0]) -> list[Release]:
    """Oldest first."""
    return [
        Release(version, package_variant)
        for version in sorted(package_variants()[package_variant].releases, key=Version)
    ]
