"""Parse the name of a runtime release, and work out which packages make it up.

A name can come from a stranger's report. So it holds only version numbers and one of our package variants, and can
never name a package to install.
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
    """One build of the runtime, such as the DirectML one: the names of its two packages, and its known releases."""

    genai: str
    onnxruntime: str
    releases: dict[str, str]  # the ONNX Runtime version that goes with each GenAI version


@functools.cache
def package_variants() -> dict[str, PackageVariant]:
    """Return the package variants in resources/releases.toml by name, including those of other platforms."""
    return msgspec.convert(tomllib.loads(resources.read_text("releases.toml")), dict[str, PackageVariant])


@dataclass(frozen=True)
class Release:
    """A release of GenAI in one package variant. As a string, it is the name that `parse_release` reads."""

    version: str
    package_variant: str = PACKAGE_VARIANTS[0]
    onnxruntime: str | None = None  # an ONNX Runtime version to use instead of the one that goes with this release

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
        """Return every package to install for this release, as pip requirements.

        The dependencies that the packages declare are ignored, because some name versions that do not exist.
        """
        package_variant = package_variants()[self.package_variant]
        final = package_variant.releases.get(self.number.base_version)
        pinned = self.onnxruntime or final  # a release that is newer than our table gets the newest
        onnxruntime = (
            [] if self.bundles_onnxruntime else [package_variant.onnxruntime + (f"=={pinned}" if pinned else "")]
        )
        numpy = "numpy" if self.number >= _NUMPY_2_FROM else "numpy<2"
        return [f"{package_variant.genai}=={self.version}", *onnxruntime, numpy]


def parse_release(name: str) -> Release:
    """Parse a name such as 0.13.1, winml-0.18.0 or 0.5.1+ort1.20.1. Raise a UsageError if it is not usable here."""
    match = _NAME.fullmatch(name.strip())
    if not match:
        example = (
            "0.13.1, winml-0.18.0 or 0.5.1+ort1.20.1" if "winml" in PACKAGE_VARIANTS else "0.13.1 or 0.5.1+ort1.20.1"
        )
        raise UsageError(f"'{name[:60]}' is not a release of the runtime. Write it like {example}.")
    release = Release(str(Version(match[2])), match[1] or PACKAGE_VARIANTS[0], match[3])
    if release.package_variant not in PACKAGE_VARIANTS:
        raise UsageError(
            f"The {release.package_variant} package variant exists only for Windows. Use {release.version} here."
        )
    if release.number.release < (0, 3):
        raise UsageError(f"{release.version} is too old: the worker drives the releases from 0.3.0 on.")
    return release


def known_releases(package_variant: str = PACKAGE_VARIANTS[0]) -> list[Release]:
    """Return the releases of a package variant that resources/releases.toml lists, oldest first."""
    return [
        Release(version, package_variant)
        for version in sorted(package_variants()[package_variant].releases, key=Version)
    ]
