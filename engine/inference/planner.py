"""Find a choice's model and device, convert and check the model, and make the Plan that loads it."""

from __future__ import annotations  # so that naming a type of `models` or `prompt` does not import onnx or tokenizers

import dataclasses
import functools
import os
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine import models, prompt
from engine.base import paths
from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError
from engine.base.progress import Reporter
from engine.case import Case, Optimization
from engine.inference.backend_choice import pick_backend
from engine.inference.plan import Choice, Plan, Target, require_task
from engine.inference.preflight import Clearance, Preflight
from engine.inference.verdicts import BackendPick
from engine.models.folder import GenaiFolder, is_direct_only, open_folder
from engine.models.library import Library
from engine.models.lora.store import AdapterStore
from engine.models.traits import Defaults
from engine.prompt.options import context_for
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import Runtime, RuntimeStore
from engine.shared_types import BackendName
from engine.worker import protocol

_KEPT_TOKENIZERS = 2  # that of the loaded model, and that of a Case which waits


@dataclass(frozen=True)
class Measure:
    """The size of a Case's prompt, and of the context that it will get."""

    prompt_tokens: int
    context: int
    left_out: int = 0  # how many of the oldest messages do not fit


class Planner:
    """Makes plans in steps, so that a run can record how far it came. `plan_for` takes all of them."""

    def __init__(self, library: Library, devices: DeviceList) -> None:
        self.needs_constants: set[tuple[str, str]] = set()  # each model and device that could not switch adapters
        self._library, self._devices = library, devices
        self._preflight, self._runtimes = Preflight(), RuntimeStore(paths.runtimes())
        self._adapters, self._cache = AdapterStore(paths.adapters()), paths.home() / "cache"
        self._mounter: models.Mounter | None = None
        self._loops: models.LoopBuilder | None = None
        self._prompter_for = functools.lru_cache(_KEPT_TOKENIZERS)(_open_prompter)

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
        runtime.require_genai()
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
        if choice.context:
            return choice
        return dataclasses.replace(choice, context=(await off_loop(_defaults, target, choice, worker_pid)).context)

    async def context_of(self, choice: Choice, worker_pid: int | None) -> int:
        """Return the context that a run will get, without converting or loading the model."""
        return (await self._look_ahead(choice, worker_pid))[2]

    async def measure(self, case: Case, worker_pid: int | None) -> Measure:
        """Count a Case's prompt without a worker. This raises the UserError that its messages and options would."""
        name, folder, context = await self._look_ahead(Choice.of(case), worker_pid)

        def count() -> Measure:
            prompt.validate(case.options)
            require_task(name, folder, case.options.task)
            prompter = self._prompter_for(folder).using(case.options)
            if case.options.task == "embed":
                return Measure(sum(map(len, prompt.texts_for(case, prompter, context))), context)
            prompter.grammar(case.messages)
            tokens, left_out = prompt.prompt_for(case, prompter, context)
            return Measure(len(tokens), context, left_out)

        return await off_loop(count)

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
            prompter = self._prompter_for(folder)
            mount = self._mount(target, folder, choice.adapter, clearance, backend, safety_checks)
            load = _load_request(folder, target, clearance, mount, capture, choice.optimization)
            if encoding := folder.traits.encoding:
                graph = str(folder.graph_path)
                load = dataclasses.replace(load, backend=backend, pooling=encoding.pooling, config=None, graph=graph)
            elif backend == "direct":
                wanted = max(context_for(choice.context, folder.config), protocol.ADAPTER_TEST_CONTEXT)
                context = min(wanted, folder.config.model.context_length)
                self._loops = self._loops or models.LoopBuilder(self._cache)
                loop = self._loops.build(
                    folder, mount, provider_of(target.device), context, quick_prefill=choice.quick_prefill
                )
                load = dataclasses.replace(load, backend=backend, loop=loop, config=None, graph=None)
            elif safety_checks and target.runtime.is_limited:
                # Old releases mask every padding token out of the prompt, and most models end each turn with theirs.
                load.overlay["model"]["pad_token_id"] = folder.config.model.vocab_size - 1
            defaults = replace(_defaults(target, choice, None), context=choice.context)
            names = target.model.name, target.device, target.runtime
            return Plan(*names, folder, prompter, load, mount, safety_checks, defaults)

        return await off_loop(work)

    async def _look_ahead(self, choice: Choice, worker_pid: int | None) -> tuple[str, GenaiFolder, int]:
        """Return the name, the folder and the context that a run will have, without converting the model."""
        target = await self.find(choice)
        folder = await off_loop(lambda: open_folder(target.model.present_path_for(target.device.layout)))
        if folder.traits.direct_context_length and (await self.pick(target, choice)).name == "direct":
            folder = folder.for_direct()
        wanted = (await self.with_context(target, choice, worker_pid)).context
        longest = folder.config.model.context_length
        context = longest if folder.traits.encoding else min(context_for(wanted, folder.config), longest)
        return target.model.name, folder, context

    def _device_for(self, wanted: str, runtime: Runtime) -> tuple[Device, list[str]]:
        """Return the device, and a notice if the CPU has to stand in for a GPU."""
        device, preferred = self._devices.resolve(wanted, plugins=not runtime.is_limited), self._devices.resolve(wanted)
        if runtime.is_limited and (provider := provider_of(preferred)).is_plugin:
            lack = f"Runtime {runtime.name} was installed beside the app's own, and has no {provider.title} plug-in"
            if device == preferred:
                raise UserError(f"{lack}. Choose another device, or the app's own runtime.")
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
        if adapter is None and (clearance.estimate is None or target.runtime.is_limited or folder.traits.encoding):
            return models.Mount()
        self._mounter = self._mounter or models.Mounter(self._adapters, self._cache)
        provider, pairing = provider_of(target.device), (target.model.name, target.device.key)
        constants = pairing in self.needs_constants or bool(os.environ.get("DMLCHAT_LORA_CONSTANTS"))
        is_chat = safety_checks and not target.runtime.is_limited
        last_logits = provider.last_logits_graph == "always" or (provider.last_logits_graph == "in chat" and is_chat)
        last_logits = last_logits and backend == "genai"  # the other backend picks its rows of logits by itself
        return self._mounter.mount(target.model, folder, provider.name, adapter, constants, last_logits)


def _defaults(target: Target, choice: Choice, worker_pid: int | None) -> Defaults:
    return models.defaults_of(target.model, target.device, worker_pid) if choice.takes_own_defaults else Defaults()


def _open_prompter(folder: GenaiFolder) -> prompt.Prompter:
    models.require_safe(folder)
    return prompt.Prompter(folder.path)


def _load_request(
    folder: GenaiFolder,
    target: Target,
    clearance: Clearance,
    mount: models.Mount,
    capture: bool,
    optimization: Optimization | None,
) -> protocol.Load:
    device, provider = target.device, provider_of(target.device)
    session: dict[str, Any] = {"log_severity_level": 0} if capture else {}
    if optimization:
        session["graph_optimization_level"] = protocol.OPTIMIZATIONS[optimization]
    threads = folder.config.model.decoder.session_options.intra_op_num_threads
    has_fp16_defaults = mount.switchable and clearance.is_fp16 and target.runtime.takes_any_session_option
    session |= provider.session_options(threads, has_fp16_defaults=has_fp16_defaults)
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
