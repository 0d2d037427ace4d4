"""Work out what a worker must load, and what it must be sent, for a choice of model, device and adapter."""

from __future__ import annotations  # so that naming a type of `models` or `prompt` does not import onnx or tokenizers

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine import models, prompt
from engine.base import paths
from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.case import OWN_DEFAULTS_FROM_VERSION, Backend, Case, Message, ModelRef, Optimization
from engine.inference.backend_choice import pick_backend
from engine.inference.preflight import Clearance, Preflight
from engine.inference.verdicts import BackendPick, Pairing
from engine.models.entries import Model
from engine.models.folder import GenaiFolder, is_direct_only, open_folder
from engine.models.library import Library
from engine.models.lora.store import AdapterStore
from engine.models.traits import Sampling
from engine.prompt.options import context_for, make_safe, search_options, with_recommended
from engine.prompt.schema import grammar_for
from engine.prompt.seeing import IMAGE_TOKEN, images_in
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime, RuntimeStore
from engine.shared_types import BackendName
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
        greeting = [Message("user", "Hello")]
        return Case(
            runtime=self.runtime,
            backend=self.backend,
            model=ModelRef(self.model),
            device=self.device,
            adapter=self.adapter,
            messages=greeting,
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
    context: int | None  # these two are for a Case that leaves them open
    sampling: Sampling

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
        options = with_recommended(replace(case.options, context=case.options.context or self.context), self.sampling)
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
            extras=await off_loop(self._extras, case),
            tiles=[protocol.Tile(start, *tile) for start, tile in tiles],
        )
        return PreparedPrompt(request, context, left_out, [*self.mount.notices, *notices], prompter)

    def _extras(self, case: Case) -> protocol.Extras | None:
        """Return the Case's options that GenAI lacks, or None if it sets none of them."""
        options = case.options
        penalties = options.presence_penalty or 0.0, options.frequency_penalty or 0.0
        guesses = self.is_direct and bool(options.guess_ahead)
        extras = protocol.Extras(options.min_p or 0.0, *penalties, options.logprobs, guesses)
        if options.json_schema is not None:
            if self.runtime.site:
                raise UserError("A JSON schema works only with the app's own runtime. Choose that, or drop the schema.")
            begun = [message.content for message in case.messages[-1:] if message.role == "assistant"]
            grammar, tokenizer = grammar_for(options.json_schema), str(self.folder.path / "tokenizer.json")
            extras = dataclasses.replace(extras, grammar=grammar, tokenizer=tokenizer, begun="".join(begun))
        return None if extras == protocol.Extras() else extras

    def _keeps_cache(self, search: dict[str, Any]) -> bool:
        provider = provider_of(self.device)
        if self.runtime.site or not provider.can_rewind or self._chunk_tokens(search["max_length"]) is None:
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


class Planner:
    """Makes plans in steps, so that a run can record how far it came. `plan_for` takes all of them."""

    def __init__(self, library: Library, devices: DeviceList) -> None:
        self.needs_constants: set[tuple[str, str]] = set()  # each model and device that could not switch adapters
        self._library, self._devices = library, devices
        self._preflight, self._runtimes = Preflight(), RuntimeStore(paths.runtimes())
        self._adapters, self._cache = AdapterStore(paths.adapters()), paths.home() / "cache"
        self._mounter: models.Mounter | None = None
        self._loops: models.LoopBuilder | None = None
        self._prompter: tuple[object, prompt.Prompter] | None = None

    async def plan_for(self, choice: Choice, report: Reporter = lambda _: None, *, safety_checks: bool = False) -> Plan:
        """Make a plan for a caller that drives a worker itself. Of the check's findings, only a hazard stops it."""
        target = await self.find(choice)
        await self.convert(target, report)
        backend = (await self.pick(target, choice)).name
        choice = await self.with_context(target, choice, None)
        clearance = await self.check(target, choice, None, backend)
        return await self.plan(target, choice, clearance, backend, safety_checks=safety_checks)

    async def find(self, choice: Choice) -> Target:
        """Look up the runtime, the device and the model, or raise a UserError that says which one is missing."""
        runtime = await off_loop(self._runtimes.find, choice.runtime)
        device, notices = self._device_for(choice.device, runtime)
        return Target(await off_loop(self._library.find, choice.model), device, runtime, notices)

    async def convert(self, target: Target, report: Reporter) -> None:
        """Convert the model for its device, unless that has been done."""
        await in_thread(lambda report: self._library.prepare(target.model, target.device.layout, report), report)

    async def pick(self, target: Target, choice: Choice) -> BackendPick:
        """Choose the backend to try."""
        only = await off_loop(lambda: is_direct_only(target.path))
        return await off_loop(
            pick_backend, choice.backend, target.pairing, target.device, target.runtime, is_direct_only=only
        )

    async def with_context(self, target: Target, choice: Choice, worker_pid: int | None) -> Choice:
        """Give the choice a context that suits the device's memory, unless it has one or keeps the old default."""
        if choice.context or not choice.takes_own_defaults:
            return choice
        context = await off_loop(lambda: models.default_context(target.model, target.device, worker_pid))
        return dataclasses.replace(choice, context=context)

    async def check(self, target: Target, choice: Choice, worker_pid: int | None, backend: BackendName) -> Clearance:
        """Look for what would make the load fail. `worker_pid` is the worker that this load would replace."""
        return await self._preflight.check(
            target.path,
            target.device,
            choice.context,
            worker_pid,
            target.runtime,
            asks_genai=backend == "genai",
            copies_weights=backend == "direct" and choice.quick_prefill and not target.device.is_gpu,
        )

    async def plan(
        self,
        target: Target,
        choice: Choice,
        clearance: Clearance,
        backend: BackendName,
        *,
        safety_checks: bool,
        capture: bool = False,
    ) -> Plan:
        """Read the tokenizer, fit the adapter to the graph, and build the request that loads both.

        Every load of a model is planned here, so here an unsafe one is refused, with or without `safety_checks`. An
        UnsupportedGraphError says that the backend `direct` cannot run the model.
        """

        def work() -> Plan:
            folder = clearance.folder or open_folder(target.path)
            models.require_safe(folder)
            if self._prompter is None or self._prompter[0] != folder.stamp:
                self._prompter = folder.stamp, prompt.Prompter(folder.path)
            mount = self._mount(target, folder, choice.adapter, clearance, backend, safety_checks)
            load = _load_request(folder, target.device, clearance, mount, capture, choice.optimization)
            if backend == "direct":
                wanted = max(context_for(choice.context, folder.config), protocol.ADAPTER_TEST_CONTEXT)
                context = min(wanted, folder.config.model.context_length)
                self._loops = self._loops or models.LoopBuilder(self._cache)
                loop = self._loops.build(
                    folder, mount, provider_of(target.device), context, quick_prefill=choice.quick_prefill
                )
                load = dataclasses.replace(load, backend=backend, loop=loop, config=None, graph=None)
            elif safety_checks and target.runtime.site:
                # Old releases mask every padding token out of the prompt, and most models end each turn with theirs.
                load.overlay["model"]["pad_token_id"] = folder.config.model.vocab_size - 1
            is_own = choice.takes_own_defaults and target.model.entry.has_own_defaults
            sampling = folder.traits.sampling if is_own else Sampling()
            names = target.model.name, target.device, target.runtime
            return Plan(*names, folder, self._prompter[1], load, mount, safety_checks, choice.context, sampling)

        return await off_loop(work)

    def _device_for(self, wanted: str, runtime: Runtime) -> tuple[Device, list[str]]:
        """Return the device, and a notice if the CPU has to stand in for a GPU."""
        device, preferred = self._devices.resolve(wanted, plugins=not runtime.site), self._devices.resolve(wanted)
        if runtime.site and (provider := provider_of(preferred)).is_plugin:
            lack = f"Runtime {runtime.name} was installed beside the app's own, and has no {provider.title} plug-in"
            if device == preferred:
                raise UserError(f"{lack}. Choose the CPU, or the app's own runtime.")
            return device, [f"{lack}, so the CPU does the work."]
        if wanted == "auto" and not device.is_gpu and self._devices.expects_gpu:
            return device, ["No DirectX 12 GPU was found, so the CPU does the work."]
        return device, []

    def _mount(
        self,
        target: Target,
        folder: GenaiFolder,
        adapter: str | None,
        clearance: Clearance,
        backend: BackendName,
        safety_checks: bool,
    ) -> models.Mount:
        # Without an adapter, leave alone a graph that we could not read, or one for a release that may refuse changes.
        if adapter is None and (clearance.estimate is None or target.runtime.site):
            return models.Mount()
        self._mounter = self._mounter or models.Mounter(self._adapters, self._cache)
        provider, pairing = provider_of(target.device), (target.model.name, target.device.key)
        constants = pairing in self.needs_constants or bool(os.environ.get("DMLCHAT_LORA_CONSTANTS"))
        is_chat = safety_checks and not target.runtime.site
        last_logits = provider.last_logits_graph == "always" or (provider.last_logits_graph == "in chat" and is_chat)
        last_logits = last_logits and backend == "genai"  # the other backend picks its rows of logits by itself
        return self._mounter.mount(target.model, folder, provider.name, adapter, constants, last_logits)


def _load_request(
    folder: GenaiFolder,
    device: Device,
    clearance: Clearance,
    mount: models.Mount,
    capture: bool,
    optimization: Optimization | None,
) -> protocol.Load:
    provider = provider_of(device)
    session: dict[str, Any] = {"log_severity_level": 0} if capture else {}
    if optimization:
        session["graph_optimization_level"] = protocol.OPTIMIZATIONS[optimization]
    threads = folder.config.model.decoder.session_options.intra_op_num_threads
    session |= provider.session_options(threads, has_fp16_defaults=mount.switchable and clearance.is_fp16)
    weights_are_elsewhere = mount.weights_folder not in (None, folder.path.resolve())
    return protocol.Load(
        folder=str(mount.weights_folder if weights_are_elsewhere else folder.path),
        binding=provider.binding(device),
        overlay={"model": {"decoder": {"session_options": session}}},
        config=clearance.config or (folder.safe_config() if weights_are_elsewhere else folder.config_for_runtime()),
        graph=str(mount.graph) if mount.graph else None,
        capture=capture,
        stamp=str(folder.stamp),
    )
