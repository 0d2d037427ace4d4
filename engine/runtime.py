"""Which release of the runtime is installed, found without importing it."""

from importlib import metadata

GENAI_FLAVOURS = (
    "onnxruntime-genai-directml",
    "onnxruntime-genai-winml",
    "onnxruntime-genai-cuda",
    "onnxruntime-genai",
)


def installed_version() -> str | None:
    found = (distribution.version for name in GENAI_FLAVOURS for distribution in metadata.distributions(name=name))
    return next(found, None)
