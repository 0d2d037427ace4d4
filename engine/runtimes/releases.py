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
BARE = "ort"  # in place of a package variant: this platform's ONNX Runtime without GenAI, which runs only bare graphs
_VERSION = r"\d{1,3}\.\d{1,3}\.\d{1,3}"
_NAME = re.compile(rf"(?:(winml)-)?v?({_VERSION}(?:rc\d)?)(?:\+ort({_VERSION}(?:\.\d{{1,12}})?))?", re.ASCII)
_BARE_NAME = re.compile(rf"{BARE}-?({_VERSION})", re.ASCII)
_NUMPY_2_FROM = Version("0.5.0")
_BARE_NUMPY_2_FROM = Version("1.19.0")


class PackageVariant(msgspec.Struct):
    """One build of the runtime, such as the DirectML one: the names of its two packages, and its known releases."""

    genai: str
    onnxruntime: str
    releases: dict[str, str]  # the ONNX Runtime version that goes with each GenAI version
    extras: dict[str, list[str]] = {}  # further requirements, for some GenAI versions


@functools.cache
def package_variants() -> dict[str, PackageVariant]:
    """Return the package variants in resources/releases.toml by name, including those of other platforms."""
    return msgspec.convert(tomllib.loads(resources.read_text("releases.toml")), dict[str, PackageVariant])


@dataclass(frozen=True)
class Release:
    """A release of GenAI in one package variant, or of ONNX Runtime alone. `parse_release` reads its string."""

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
    def package(self) -> str:
        """The name of the package that `version` is a version of."""
        is_bare = self.package_variant == BARE
        variant = package_variants()[PACKAGE_VARIANTS[0] if is_bare else self.package_variant]
        return variant.onnxruntime if is_bare else variant.genai

    @property
    def bundles_onnxruntime(self) -> bool:
        return self.number.release < (0, 4)

    def requirements(self) -> list[str]:
        """Return every package to install for this release, as pip requirements.

        The dependencies that the packages declare are ignored, because some name versions that do not exist.
        """
        if self.package_variant == BARE:
            return [f"{self.package}=={self.version}", "numpy" if self.number >= _BARE_NUMPY_2_FROM else "numpy<2"]
        package_variant = package_variants()[self.package_variant]
        final = package_variant.releases.get(self.number.base_version)
        pinned = self.onnxruntime or final  # a release that is newer than our table gets the newest
        onnxruntime = (
            [] if self.bundles_onnxruntime else [package_variant.onnxruntime + (f"=={pinned}" if pinned else "")]
        )
        numpy = "numpy" if self.number >= _NUMPY_2_FROM else "numpy<2"
        return [
            f"{package_variant.genai}=={self.version}",
            *onnxruntime,
            numpy,
            *package_variant.extras.get(self.version, []),
        ]


def parse_release(name: str) -> Release:
    """Parse a name such as 0.13.1, winml-0.18.0, 0.5.1+ort1.20.1 or ort-1.20.1, or raise a UsageError."""
    if bare := _BARE_NAME.fullmatch(name.strip()):
        return Release(str(Version(bare[1])), BARE)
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


def for_bare_graph(name: str) -> str:
    """Return the name of the release that a user means for a bare graph, where 1.20.1 is a release of ONNX Runtime."""
    return f"{BARE}-{name.strip()}" if re.fullmatch(r"1\.\d{1,3}\.\d{1,3}", name.strip(), re.ASCII) else name


def known_releases(package_variant: str = PACKAGE_VARIANTS[0]) -> list[Release]:
    """Return the releases of a package variant that resources/releases.toml lists, oldest first."""
    if package_variant == BARE:
        paired = filter(None, package_variants()[PACKAGE_VARIANTS[0]].releases.values())
        return [Release(version, BARE) for version in sorted(set(paired), key=Version)]
    return [
        Release(version, package_variant)
        for version in sorted(package_variants()[package_variant].releases, key=Version)
    ]
