"""Work out what a worker must load for a choice of model, device and adapter."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.base import paths
from engine.base.background import in_thread
from engine.base.errors import UserError
from engine.case import Case, Optimization, Outcome
from engine.events import Listener, Progress
from engine.inference.preflight import Clearance, Preflight
from engine.models.folder import GenaiFolder, open_folder
from engine.models.library import Library, Model
from engine.models.lora.store import AdapterStore
from engine.models.names import PIECE_TOKENS
from engine.prompt.options import make_safe, search_options
from engine.providers import evidence, usage
from engine.providers.devices import Device, DeviceList
from engine.runtimes.store import Runtime, RuntimeStore
from engine.worker import protocol

if TYPE_CHECKING:
    from engine.models.lora.mounting import Mount, Mounter
    from engine.prompt.prompter import Prompter

# From 32 tokens on, the WebGPU plug-in 0.4.0 takes an attention kernel that gives wrong results on Mesa's lavapipe.
_LONGEST_SOFTWARE_PIECE = 31
_LONG_ROPE_FROM_TOKENS = 4096
# An fp16 graph whose inputs have defaults crashes the CPU provider in this optimiser, as of ONNX Runtime 1.24.
WITHOUT_FP16_FUSION = {"optimization.disable_specified_optimizers": "FuseFp16InitializerToFp32NodeTransformer"}


@dataclass(frozen=True)
class Choice:
    model: str
    device: str
    adapter: str | None = None
    context: int | None = None
    force: bool = False  # load in spite of the check's warnings
    runtime: str | None = None
    optimization: Optimization | None = None

    @classmethod
    def of(cls, case: Case, force: bool = False) -> "Choice":
        options = case.options
        return cls(
            case.model.name, case.device, case.adapter, options.context, force, case.runtime, options.optimization
        )


@dataclass(frozen=True)
class Plan:
    model: str
    device: Device
    runtime: Runtime
    folder: GenaiFolder
    prompter: "Prompter"
    load: protocol.Load
    mount: "Mount"

    @property
    def activation(self) -> protocol.Activate:
        file, baseline = (str(path) if path else None for path in (self.mount.file, self.mount.baseline))
        return protocol.Activate(file, self.device.provider != "cpu" and self.mount.adapter is not None, baseline)

    async def request(self, case: Case, guarded: bool, outcome: Outcome) -> protocol.Generate:
        from engine.prompt.budget import prompt_for

        search = search_options(case.options, self.folder.config, self.device.provider)
        if guarded:
            outcome.notices += make_safe(search, self.folder.config)
        context = search["max_length"]
        tokens, left_out = await in_thread(lambda _: prompt_for(case, self.prompter, context if guarded else None))
        if left_out:
            outcome.notices.append(f"The {left_out} oldest messages no longer fit the context, and were left out.")
        outcome.context, outcome.search = context, search
        outcome.prompt_tokens, outcome.left_out = len(tokens), left_out
        end_tokens = [*self.folder.end_tokens, *self.prompter.end_tokens]
        chunk_tokens, keep = self.chunk_tokens(len(tokens)), self._keeps_cache(search, guarded)
        return protocol.Generate(tokens, search, end_tokens, case.options.max_tokens, chunk_tokens, keep)

    def _keeps_cache(self, search: dict[str, Any], guarded: bool) -> bool:
        if self.runtime.site or self.chunk_tokens(search["max_length"]) is None:
            return False  # on DirectML a rewound generator gives wrong tokens without an error
        # Logits in fp16 often tie, and our sampler orders ties otherwise than the runtime. So a replay needs ours too.
        samples_in_fp16 = self.device.provider == "webgpu" and search["do_sample"]
        return guarded or (samples_in_fp16 and search["top_k"] <= self.folder.config.model.vocab_size)

    def chunk_tokens(self, prompt_tokens: int) -> int | None:
        """Reading the prompt in pieces gives progress, a quick Stop and a lower peak of memory."""
        if self.folder.config.model.type.startswith("phi") and prompt_tokens > _LONG_ROPE_FROM_TOKENS:
            return None  # these choose their position encoding by the length seen so far
        return PIECE_TOKENS.get(self.device.provider)


class Planner:
    def __init__(self, library: Library, devices: DeviceList, listener: Listener) -> None:
        self._library, self._devices, self._listener = library, devices, listener
        self._preflight, self._runtimes = Preflight(), RuntimeStore(paths.runtimes())
        self._adapters, self._cache = AdapterStore(paths.adapters()), paths.home() / "cache"
        self.needs_constants: set[tuple[str, str]] = set()  # each model and device that could not switch adapters
        self._mounter: Mounter | None = None
        self._prompter: tuple[object, Prompter] | None = None

    async def plan(
        self, choice: Choice, outcome: Outcome, *, checked: bool, capture: bool, pid: int | None
    ) -> Plan | None:
        """None if the check stopped it; `outcome` then says why. `pid` is the worker that runs now, if any."""
        runtime = self._runtimes.find(choice.runtime)
        device = self._device_for(choice.device, runtime, outcome)
        outcome.device, outcome.runtime = evidence.unconfirmed(device), runtime.name
        model = self._library.find(choice.model)
        outcome.model = model.name
        path = await in_thread(lambda report: self._library.prepare(model, device.layout, report), self._listener)
        if pid is None:
            self._listener(Progress("Loading the model"))
        clearance = await self._preflight.check(path, device, choice.context, pid, runtime)
        if checked and clearance.blocks(choice.force):
            outcome.status, outcome.stage, outcome.blocked = "error", "load", True
            outcome.findings = clearance.findings
            outcome.error = clearance.findings[0].evidence or clearance.findings[0].title
            outcome.context = clearance.context
            return None
        outcome.notices += [f"{f.title}. {f.evidence}" for f in clearance.findings if f.level == "corrected"]
        folder = clearance.folder or open_folder(path)
        mount, prompter = await in_thread(
            lambda _: self._read(model, folder, device, choice.adapter, clearance, runtime, checked)
        )
        load = _load_request(folder, device, clearance, mount, capture, choice.optimization)
        if checked and runtime.site:
            # Old releases mask every padding token out of the prompt, and most models end each turn with theirs.
            load.overlay["model"]["pad_token_id"] = folder.config.model.vocab_size - 1
        return Plan(model.name, device, runtime, folder, prompter, load, mount)

    def _device_for(self, wanted: str, runtime: Runtime, outcome: Outcome) -> Device:
        device = self._devices.resolve(wanted, webgpu=not runtime.site)
        no_plugin = f"Runtime {runtime.name} was installed beside the app's own, and has no WebGPU plug-in"
        if device.provider == "webgpu" and runtime.site:
            raise UserError(f"{no_plugin}. Choose the CPU, or the app's own runtime.")
        if device != self._devices.resolve(wanted):
            outcome.notices.append(f"{no_plugin}, so the CPU does the work.")
        elif wanted == "auto" and device.provider == "cpu" and self._devices.expects_gpu:
            outcome.notices.append("No DirectX 12 GPU was found, so the CPU does the work.")
        return device

    def _read(
        self,
        model: Model,
        folder: GenaiFolder,
        device: Device,
        adapter: str | None,
        clearance: Clearance,
        runtime: Runtime,
        checked: bool,
    ) -> tuple["Mount", "Prompter"]:
        from engine.models.lora.mounting import Mount, Mounter
        from engine.prompt.prompter import Prompter

        if self._prompter is None or self._prompter[0] != folder.stamp:
            self._prompter = folder.stamp, Prompter(folder.path)
        # No branches are kept ready in a graph that we could not read, or for a release that may not take them.
        if adapter is None and (clearance.estimate is None or runtime.site):
            return Mount(), self._prompter[1]
        self._mounter = self._mounter or Mounter(self._adapters, self._cache)
        constants = (model.name, device.key) in self.needs_constants or bool(os.environ.get("DMLCHAT_LORA_CONSTANTS"))
        last_logits = device.provider == "webgpu" or (device.provider == "cpu" and checked and not runtime.site)
        return self._mounter.mount(model, folder, device.provider, adapter, constants, last_logits), self._prompter[1]


def _load_request(
    folder: GenaiFolder,
    device: Device,
    clearance: Clearance,
    mount: "Mount",
    capture: bool,
    optimization: Optimization | None,
) -> protocol.Load:
    session: dict[str, Any] = {"log_severity_level": 0} if capture else {}
    if optimization:
        session["graph_optimization_level"] = protocol.OPTIMIZATIONS[optimization]
    if device.provider == "cpu":
        threads = folder.config.model.decoder.session_options.intra_op_num_threads
        session["intra_op_num_threads"] = usage.inference_threads() if threads is None else threads
        session |= WITHOUT_FP16_FUSION if mount.switchable and clearance.is_fp16 else {}  # old releases refuse it
    power = "low-power" if device.kind == "integrated" else "high-performance"
    elsewhere = mount.weights_folder not in (None, folder.path.resolve())
    return protocol.Load(
        folder=str(mount.weights_folder if elsewhere else folder.path),
        provider=device.provider,
        luid=device.luid_value,
        overlay={"model": {"decoder": {"session_options": session}}},
        config=clearance.config or (folder.raw_config() if elsewhere else None),
        graph=str(mount.graph) if mount.graph else None,
        capture=capture,
        stamp=str(folder.stamp),
        pci_ids=device.pci_ids,
        provider_options={"powerPreference": power} if device.provider == "webgpu" else {},
        longest_piece=_LONGEST_SOFTWARE_PIECE if device.kind == "software" else None,
    )
