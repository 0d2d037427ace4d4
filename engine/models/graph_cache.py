"""The folder of rewritten graphs and adapters that workers load. Anything in it can be made again."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from engine.base.files import replacing

_CACHED_FILES = 24


@dataclass(frozen=True)
class GraphCache:
    folder: Path

    def keep(self, content: bytes, suffix: str) -> Path:
        """Write `content`, drop the least recently used files, and return the new file's path.

        A file is named by its content's hash, so that an unchanged graph does not make the worker reload.
        """
        path = self.folder / (hashlib.sha256(content).hexdigest()[:24] + suffix)
        if not path.exists() or path.read_bytes() != content:  # a damaged file is made again
            with replacing(path) as scratch:
                scratch.write_bytes(content)
        with contextlib.suppress(OSError):  # in use by another worker
            os.utime(path)
            for old in sorted(self.folder.glob("*.onnx*"), key=lambda file: file.stat().st_mtime)[:-_CACHED_FILES]:
                old.unlink()
        return path
