"""Read what a log says about its failure without knowing the cause."""

import re

import msgspec

from engine.base.log_search import Pattern, compile_linear, squeeze
from engine.inference import codes

_AROUND_BYTES = 3000  # enough for Python's stack before the message, and for C#'s or Java's after it
_LONGEST_MESSAGE, _LEAD_BYTES = 400, 120
# How the line that states a failure looks: first in the runtime's own words, then in any program's.
_ERROR_LINES = (
    r"Non-zero status code|\[ONNXRuntimeError\]|\[ErrorCode:|\[E:onnxruntime|Error code - ORT_|EP Error \w"
    r"|(OnnxRuntime(GenAI)?|Ort|GenAI)Exception:|(onnxruntime[\w.-]*|DirectML)\.(dll|pyd)!\w+: \(caller",
    r"(?-i:\w(Error|Exception):|\b(ERROR|FATAL|ERR)\b)|\berror:|what\(\):|panicked at|Faulting module|core dumped",
)
_PROVIDERS = {  # each provider's name, and how messages spell it
    "DirectML": "Dml|DirectML",
    "CUDA": "CUDA",
    "TensorRT": "(Nv)?TensorRT(RTX)?",
    "QNN": "QNN",
    "OpenVINO": "OpenVINO(-EP)?",
    "Vitis AI": "VitisAI",
    "WebGPU": "WebGpu",
    "Core ML": "CoreML",
    "ROCm": "ROCm",
    "MIGraphX": "MIGraphX",
    "CPU": "CPU",
}
# A source file or a node of the provider is better evidence than its name, which may only be part of a list.
_PROVIDER_PATTERNS = (
    r"providers[/_]?({0})|running ({0})|({0}) (failure \d|error)|({0})\.dll!|src/?({0})/?({0})_",
    r"({0})ExecutionProvider",
)
# The stages are those of an Outcome. Of two in one stack, the later one failed, so the latest comes first here.
_STAGES = {
    "decode": ("While generating tokens", r"generate_?next_?token|compute_?logits"),
    "prefill": ("While reading the prompt", r"append_?token"),
    "run": (
        "While running the model",
        r"while running|(sess|session)\.run|RunImpl|ExecuteKernel|for input:|input feed",
    ),
    "generator": ("While setting up the generator", r"og\.Generator\(|Generator[.:]\.ctor|OgaCreateGenerator"),
    "adapter": ("While loading a LoRA adapter", r"adapters\.load|LoadAdapter|set_?active_?adapter"),
    "load": (
        "While loading the model",
        r"during initialization|Load model|(load|loading) model|og\.(Model|Tokenizer)\(|(Model|Tokenizer)\.\.ctor"
        r"|create_?(inference_)?session|InferenceSession(\(|\.Init|::Init|\.\.ctor)|OgaCreateModel",
    ),
    "import": ("While loading the runtime", r"(ImportError|ModuleNotFoundError) ~150 onnxruntime"),
}
_NODES = (
    r"while running (?P<operator>[\w.:-]+?) node\. Name:(?P<node>.*?) Status Message",
    r"Node:? ?\((?P<node>[^()]*)\) Op \((?P<operator>\w+)\)",
    r"In Node, \((?P<node>[^,]*), (?P<operator>\w+),",
    r"while running (?P<operator>[\w.:-]+?) node",
)
_LANGUAGES = {
    "Python": r"Traceback \(most recent|\[ONNXRuntimeError\]|\.py\", line|pybind11_state|python\w*\.exe",
    ".NET": r"Microsoft\.ML\.OnnxRuntime|\[ErrorCode:|\.cs:line|System\.\w+Exception|[\\/]net\d+\.\d",
}
_MODEL = r"(?:[a-z]:)?[\w./\\-]*\w\.onnx\b"
_RUNTIME = r"onnx|genai|directml|ExecutionProvider|Non-zero status code|\[ErrorCode:|\Wog\.[a-z]|generator\.[a-z]+_"


class Clues(msgspec.Struct, frozen=True):
    """What a log states about its first error. A field is None if the log does not say."""

    message: str | None = None
    line: int | None = None
    status: str | None = None  # ONNX Runtime's own, such as INVALID_GRAPH
    provider: str | None = None
    operator: str | None = None
    node: str | None = None
    stage: str | None = None  # as in an Outcome, or "run" for a session's run outside GenAI
    names_runtime: bool = False  # whether the text around the error mentions ONNX Runtime at all
    language: str | None = None  # that of the program: "Python" or ".NET"
    model: str | None = None  # the .onnx file that the log names first

    def by_heading(self) -> dict[str, str]:
        """Return the clues that were found, in words."""
        rows = {
            f"Line {self.line}": self.message,
            "Stage": self.stage and _STAGES[self.stage][0],
            "Execution provider": self.provider,
            "Operator": self.operator,
            "Node": self.node,
            "Status": self.status and f"{self.status}: {codes.runtime_statuses()[self.status]}",
        }
        return {heading: value for heading, value in rows.items() if value}


def read_clues(log: bytes) -> Clues:
    """Read the clues around the first error of a log from `as_bytes`."""
    error = next(filter(None, (compile_linear(source).search(log) for source in _ERROR_LINES)), None)
    language = next((name for name, source in _LANGUAGES.items() if compile_linear(source).search(log)), None)
    if error is None:
        return Clues(language=language)
    model = compile_linear(_MODEL).search(log, max(0, error.start() - _AROUND_BYTES), error.start() + _AROUND_BYTES)
    at = error.start()
    start = max(log.rfind(b"\n", 0, at) + 1, at - _LEAD_BYTES)
    message = log[start : at + _AROUND_BYTES].partition(b"\n")[0].decode("utf-8", "ignore")
    after, around = (
        squeeze(log[start : at + _AROUND_BYTES]),
        squeeze(log[max(0, at - _AROUND_BYTES) : at + _AROUND_BYTES]),
    )
    node = next((found.groupdict() for source in _NODES if (found := _search(source, after))), {})
    names = {_text(name): _shortened(_text(value)) or None for name, value in node.items()}
    return Clues(
        message=_shortened(_text(message)),
        line=log.count(b"\n", 0, at) + 1,
        status=_status(after),
        provider=_provider(after) or _provider(around),
        operator=names.get("operator"),
        node=names.get("node"),
        stage=next((stage for stage, (_, source) in _STAGES.items() if _search(source, around)), None),
        names_runtime=bool(_search(_RUNTIME, around)),
        language=language,
        model=_text(model[0]) if model else None,
    )


def _search(source: str, squeezed: bytes) -> re.Match[bytes] | None:
    return next(iter(Pattern.parse(source).search(squeezed)), None)


def _status(squeezed: bytes) -> str | None:
    spelt = r"(\]:\d+:|ErrorCode:|Error code - ORT_)"
    return next((name for name in codes.runtime_statuses() if _search(spelt + name.replace("_", "_?"), squeezed)), None)


def _provider(squeezed: bytes) -> str | None:
    for pattern in _PROVIDER_PATTERNS:
        found = {name: _search(pattern.format(spelling), squeezed) for name, spelling in _PROVIDERS.items()}
        if starts := {name: match.start() for name, match in found.items() if match}:
            return min(starts, key=starts.__getitem__)
    return None


def _text(value: bytes | str) -> str:
    """Return a part of the log without control characters, which a terminal would act on."""
    text = value if isinstance(value, str) else value.decode("utf-8", "ignore")
    return "".join(character if character.isprintable() else " " for character in text).strip()


def _shortened(text: str) -> str:
    """Cut the middle out of a long message. Its end usually says what went wrong."""
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} … {text[-half:]}"
