"""Work out what a worker must load, and what it must be sent, for a choice of model, device and adapter."""

from __future__ import annotations  # so that naming a type of `models` or `prompt` does not import onnx or tokenizers

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine import models, prompt
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import OWN_DEFAULTS_FROM_VERSION, Backend, Case, Message, ModelRef, Optimization, Options, Task
from engine.inference.verdicts import Pairing
from engine.models.entries import Model
from engine.models.folder import GenaiFolder
from engine.models.traits import Defaults
from engine.prompt.options import make_safe, search_options, with_defaults
from engine.prompt.seeing import IMAGE_TOKEN, images_in
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime
from engine.worker import protocol

_LONG_ROPE_FROM_TOKENS = 4096


@dataclass(frozen=True)
class Choice:
    """The part of a Case that decides what is loaded."""

    model: str
    device: str
    adapter: str | None = None
    context: int | None = None
    force: bool = False  # load in spite of the check's warnings
    runtime: str | None = None
    optimization: Optimization | None = None
    backend: Backend = "genai"
    quick_prefill: bool = False
    takes_own_defaults: bool = True  # those that the model has of its own: see engine.models.defaults

    @classmethod
    def of(cls, case: Case, force: bool = False) -> Choice:
        if case.graph:
            raise UserError("This Case runs a bare ONNX file, and cannot chat. Replay it in the lab instead.")
        options = case.options
        return cls(
            model=case.model.name,
            device=case.device,
            adapter=case.adapter,
            context=options.context,
            force=force,
            runtime=case.runtime,
            optimization=options.optimization,
            backend=case.backend,
            quick_prefill=bool(options.quick_prefill),
            takes_own_defaults=case.version >= OWN_DEFAULTS_FROM_VERSION,
        )

    def as_case(self) -> Case:
        """Return a short Case that loads the same, so that a failure without a message can be reported and repeated."""
        options = Options(
            context=self.context, optimization=self.optimization, quick_prefill=self.quick_prefill or None
        )
        return Case(
            runtime=self.runtime,
            backend=self.backend,
            model=ModelRef(self.model),
            device=self.device,
            adapter=self.adapter,
            options=options,
            messages=[Message("user", "Hello")],
        )


@dataclass(frozen=True)
class Target:
    """What the names in a Choice mean on this computer."""

    model: Model
    device: Device
    runtime: Runtime
    notices: list[str]

    @property
    def path(self) -> Path:
        """The folder that holds the model for this device, once it has been converted."""
        return self.model.path_for(self.device.layout)

    def pairing(self) -> Pairing:
        """Return what is known of this model on this device. This waits for the disk."""
        return Pairing(self.path, self.device, self.runtime.name)


@dataclass(frozen=True)
class PreparedPrompt:
    """A Case's messages and options as a request for the worker, with what had to change on the way."""

    request: protocol.Generate
    context: int
    left_out: int  # how many of the oldest messages did not fit
    notices: list[str]
    prompter: prompt.Prompter  # with the Case's tools, and its choice about thinking


@dataclass(frozen=True)
class PreparedTexts:
    """A Case's texts as a request for their embeddings."""

    request: protocol.Embed
    context: int


@dataclass(frozen=True)
class Plan:
    """All that is needed to load a model in a worker, and to turn Cases into requests for it."""

    model: str
    device: Device
    runtime: Runtime
    folder: GenaiFolder
    prompter: prompt.Prompter
    load: protocol.Load
    mount: models.Mount
    safety_checks: bool
    defaults: Defaults

    @property
    def is_direct(self) -> bool:
        return self.load.backend == "direct"

    @property
    def activation(self) -> protocol.Activate:
        """The request that switches the adapter on. A GPU might ignore one, so there the worker confirms its effect."""
        file, baseline = (str(path) if path else None for path in (self.mount.file, self.mount.baseline))
        return protocol.Activate(file, self.device.is_gpu and self.mount.adapter is not None, baseline)

    async def prepare(self, case: Case) -> PreparedPrompt:
        """Tokenise a Case's messages and work out its search options."""
        require_task(self.model, self.folder, case.options.task)
        options = with_defaults(case.options, self.defaults)
        config, case, prompter = self.folder.config, replace(case, options=options), self.prompter.using(options)
        search = search_options(case.options, config, provider_of(self.device).needs_shared_buffer)
        notices = make_safe(search, config) if self.safety_checks else []
        context = search["max_length"]
        limit = context if self.safety_checks else None
        if self.is_direct and case.options.share_buffer is False:
            notices.append("The direct backend always has one buffer for the KV cache, so share_buffer was ignored.")
        tokens, left_out = await off_loop(lambda: prompt.prompt_for(case, prompter, limit))
        tiles = await off_loop(prompter.seeing.tiles, tokens, images_in(case.messages))
        if tiles:
            image_token = prompter.token_id(prompter.seeing.token) or 0  # the graph never reads its embedding
            tokens = [image_token if token == IMAGE_TOKEN else token for token in tokens]
        if left_out:
            notices.append(f"The {left_out} oldest messages no longer fit the context, and were left out.")
        request = protocol.Generate(
            tokens,
            search,
            end_tokens=[*self.folder.end_tokens, *self.prompter.end_tokens],
            max_tokens=case.options.max_tokens,
            chunk_tokens=None if self.is_direct else self._chunk_tokens(len(tokens)),
            keep=self.is_direct or self._keeps_cache(search),
            repetition_penalty=search.get("repetition_penalty", config.search.repetition_penalty),
            extras=await off_loop(self._extras, case, prompter),
            tiles=[protocol.Tile(start, *tile) for start, tile in tiles],
        )
        return PreparedPrompt(request, context, left_out, [*self.mount.notices, *notices], prompter)

    async def prepare_texts(self, case: Case) -> PreparedTexts:
        """Tokenise the texts of a Case whose task is to embed them."""
        require_task(self.model, self.folder, case.options.task)
        context, prompter = self.folder.config.model.context_length, self.prompter.using(case.options)
        return PreparedTexts(protocol.Embed(await off_loop(prompt.texts_for, case, prompter, context)), context)

    def _extras(self, case: Case, prompter: prompt.Prompter) -> protocol.Extras | None:
        """Return the Case's options that GenAI lacks, or None if it sets none of them."""
        options = case.options
        penalties = options.presence_penalty or 0.0, options.frequency_penalty or 0.0
        guesses = self.is_direct and bool(options.guess_ahead)
        extras = protocol.Extras(options.min_p or 0.0, *penalties, options.logprobs, guesses)
        if grammar := prompter.grammar(case.messages):
            if self.runtime.is_limited:
                raise UserError(
                    f"The runtime {self.runtime.name} cannot enforce a JSON schema or a required tool call. Choose the "
                    "app's own runtime, or leave the reply free."
                )
            begun = [message.content for message in case.messages[-1:] if message.role == "assistant"]
            tokenizer = str(self.folder.path / "tokenizer.json")
            extras = dataclasses.replace(extras, grammar=grammar, tokenizer=tokenizer, begun="".join(begun))
        return None if extras == protocol.Extras() else extras

    def _keeps_cache(self, search: dict[str, Any]) -> bool:
        provider = provider_of(self.device)
        if self.runtime.is_limited or not provider.can_rewind or self._chunk_tokens(search["max_length"]) is None:
            return False
        # A kept cache means our own sampler. Logits in fp16 often tie, and it orders ties otherwise than GenAI's does,
        # so a replay has to use it too in order to give chat's reply.
        samples_in_fp16 = provider.layout.half and search["do_sample"]
        return self.safety_checks or (samples_in_fp16 and search["top_k"] <= self.folder.config.model.vocab_size)

    def _chunk_tokens(self, prompt_tokens: int) -> int | None:
        """Return the size of a prefill chunk. Chunks give progress, a quick Stop and a lower peak of memory."""
        if self.folder.config.model.type.startswith("phi") and prompt_tokens > _LONG_ROPE_FROM_TOKENS:
            return None  # these models choose their position encoding by the length that they have seen so far
        return provider_of(self.device).prefill_chunk_tokens


def require_task(model: str, folder: GenaiFolder, task: Task | None) -> None:
    """Raise a UserError unless a model is of the kind that the task needs."""
    if folder.traits.encoding and task != "embed":
        raise UserError(f"{model} only makes embeddings, and cannot write text. Choose another model.")
    if not folder.traits.encoding and task == "embed":
        raise UserError(
            f"{model} is a decoder, and DML Chat makes embeddings only with encoders such as BERT. Get one with: "
            f"dmlchat models pull {models.EMBEDDER}"
        )
