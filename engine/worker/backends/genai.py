"""The backend that runs a model through ONNX Runtime GenAI, on any of its releases from 0.3.0 on.

Up to 0.5.2, the prompt is a parameter of the generator and the caller runs the model. From 0.6.0, tokens are appended.
"""

from typing import Any

# numpy comes first, as in users' scripts: in the other order, a release that damages the heap fails differently.
import numpy as np
import onnxruntime_genai as og

from engine.worker import protocol
from engine.worker.backends import genai_loading
from engine.worker.backends.interface import Backend, Logits

_SHORTEST_CHUNK_TOKENS = 32  # from this size on, a token's chunk changes at most the last bits of its result


class GenaiBackend(Backend):
    native_library = "onnxruntime-genai.dll"
    chooses_tokens = True

    def __init__(self) -> None:
        if not hasattr(og, "Model"):
            raise ImportError("onnxruntime_genai has lost its files: another package variant of it was uninstalled")
        self.runtime = f"{og.__id__} {og.__version__}"
        self._appends_tokens = hasattr(og.Generator, "append_tokens")
        self._model: Any = None
        self._adapters: Any = None
        self._loaded_adapters: set[str] = set()
        self._active_adapter: str | None = None
        self._generator: Any = None
        self._params: Any = None  # old releases keep only a pointer into it
        self._serves_several_prompts = False
        self._read_tokens = 0
        self._device_chunk_tokens: int | None = None
        self._has_logits = False  # on old releases: the model has run for the token that comes next

    def load(self, request: protocol.Load) -> str:
        if request.capture:
            # The options that print inputs, tokens or logits stay off, because logs end up in reports.
            og.set_log_options(enabled=True, ansi_tags=False, warning=True, ort_lib=True)
        longest = request.binding.longest_chunk_tokens
        self.shortest_chunk_tokens = longest // 3 if longest else _SHORTEST_CHUNK_TOKENS
        # The last chunk also takes a remainder that is too short, and must still not exceed the longest.
        self._device_chunk_tokens = longest and longest - self.shortest_chunk_tokens
        self._model = genai_loading.open_model(og, request)
        return str(self._model.device_type)

    def activate(self, adapter_file: str | None) -> None:
        if adapter_file and adapter_file not in self._loaded_adapters:
            if not hasattr(og, "Adapters"):
                raise NotImplementedError("This release of the runtime has no LoRA adapters. They came with 0.5.0.")
            self._adapters = self._adapters or og.Adapters(self._model)
            self._adapters.load(adapter_file, adapter_file)
            self._loaded_adapters.add(adapter_file)
        self._active_adapter = adapter_file

    def begin(self, search: dict[str, Any], prompt: list[int] | None) -> None:
        self.end()  # two caches might not fit
        self._serves_several_prompts, self._has_logits, self._read_tokens = prompt is None, False, 0
        self._params = og.GeneratorParams(self._model)
        if self._appends_tokens:
            self._params.set_search_options(**search)
        else:
            self._params.set_search_options(**{key: value for key, value in search.items() if key != "batch_size"})
            self._params.input_ids = np.array(prompt, np.int32)
        self._generator = og.Generator(self._model, self._params)
        if self._active_adapter:
            self._generator.set_active_adapter(self._adapters, self._active_adapter)

    def rewind(self, position: int) -> int | None:
        position = min(position, self._read_tokens - 1)  # a rewind to the full length would leave an end token pending
        position = position if position >= self.shortest_chunk_tokens else 0
        try:
            self._generator.rewind_to(position)
        except RuntimeError:  # the model has a sliding window, or a recurrent state
            return None
        self._read_tokens = position
        return position

    def chunk_tokens(self, asked: int | None) -> int | None:
        return (self._device_chunk_tokens or asked) if self._appends_tokens else None

    def read(self, tokens: list[int]) -> None:
        self._read_tokens += len(tokens)
        if self._appends_tokens:
            self._generator.append_tokens(np.array(tokens, np.int32))
        else:
            self._generator.compute_logits()
            self._has_logits = True

    def write(self, tokens: list[int]) -> Logits:
        if self._serves_several_prompts:
            self._generator.append_tokens(np.array(tokens, np.int32))
        elif not hasattr(self._generator, "set_logits"):
            raise NotImplementedError("This release of the runtime cannot be told which token to write.")
        else:  # DirectML refuses a second append, so GenAI is left with only this token to choose
            forced = np.full((1, 1, self._generator.get_logits().size), -1e4, np.float32)
            forced[0, 0, tokens[0]] = 0
            self._generator.set_logits(forced)
            self._generator.generate_next_token()
        return self._generator.get_logits().reshape(1, -1)

    def step(self) -> int:
        if not self._appends_tokens and not self._has_logits:
            self._generator.compute_logits()
        self._has_logits = False
        self._generator.generate_next_token()
        return int(self._generator.get_next_tokens()[0])

    def logits(self) -> Logits:
        # `get_logits` is quicker, but old releases lack it, and after `step` it would run the model again.
        if self._serves_several_prompts:
            return self._generator.get_logits().ravel()
        logits = self._generator.get_output("logits")
        return logits.reshape(-1, logits.shape[-1])[-1].astype(np.float32)

    def is_done(self) -> bool:
        return bool(self._generator.is_done())

    def end(self) -> None:
        self._generator = None
        self._params = None

    def unknown_keys(self, config: dict[str, Any]) -> list[list[str]]:
        """Return the keys of a genai_config.json that this release refuses."""
        return genai_loading.unknown_keys(og, config)
