"""Find the licences of the software that the app runs on: those in its packages, and those that the installer adds."""

import re
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from engine.base import paths

_LICENCE_FILE = re.compile(
    r"(^|/)licenses/|(^|/)(licen[sc]e|copying|notice|thirdpartynotices)[\w.-]*(?<!\.py)(?<!\.pyc)$", re.IGNORECASE
)


@dataclass(frozen=True)
class Licence:
    software: str  # its name, with its version if that is known
    stated: str  # what its package says about the licence
    files: list[Path]

    def text(self) -> str:
        texts = (f"{path.name}\n\n{path.read_text('utf-8', 'replace')}" for path in self.files)
        return "\n\n".join(filter(None, [self.stated, *texts])) or "Its package does not hold its licence."


def find_licences() -> list[Licence]:
    """Return the licences, sorted by their software's name. This waits for the disk."""
    found = []
    for package in metadata.distributions():
        files = [Path(str(each.locate())) for each in package.files or [] if _LICENCE_FILE.search(each.as_posix())]
        fields = package.metadata.get_all
        classes = [each.rpartition(":: ")[2] for each in fields("Classifier", []) if each.startswith("License")]
        stated = [*fields("License-Expression", []), *fields("License", []), *classes, ""][0]
        if package.name != "dmlchat":
            found.append(Licence(f"{package.name} {package.version}", stated, [*filter(Path.is_file, files)]))
    installed = paths.bundle()
    for folder in installed.glob("licenses/*") if installed else []:
        found.append(Licence(folder.name, "", sorted(filter(Path.is_file, folder.rglob("*")), reverse=True)))
    return sorted(found, key=lambda licence: licence.software.lower())
