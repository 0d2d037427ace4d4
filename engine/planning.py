"""Work out what a worker must load for a choice of model, device and adapter."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine import paths, protocol
from engine.adapters.store import AdapterStore
from engine.background import in_thread
from engine.case import Outcome
from engine.events import Listener, Progress
from engine.hardware import evidence, usage
from engine.hardware.devices import Device, DeviceList
from engine.models.folder import GenaiFolder, open_folder
from engine.models.library import Library, Model
from engine.preflight import Clearance, Preflight

if TYPE_CHECKING:
    from engine.adapters.mounting import Mount, Mounter
    from engine.chat.prompt import Prompter

_CHUNK_TOKENS = 128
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


@dataclass(frozen=True)
class Plan:
    model: str
    device: Device
    folder: GenaiFolder
    prompter: "Prompter"
    load: protocol.Load
    mount: "Mount"

    @property
    def activation(self) -> protocol.Activate:
        file, baseline = (str(path) if path else None for path in (self.mount.file, self.mount.baseline))
        return protocol.Activate(file, self.device.provider != "cpu" and self.mount.adapter is not None, baseline)

    def chunk_tokens(self, prompt_tokens: int) -> int | None:
        """Reading the prompt in pieces gives progress, a quick Stop and a lower peak of memory."""
        if self.device.provider == "dml":
            return None  # it refuses a second piece
        if self.folder.config.model.type.startswith("phi") and prompt_tokens > _LONG_ROPE_FROM_TOKENS:
            return None  # these choose their position encoding by the length seen so far
        return _CHUNK_TOKENS


class Planner:
    def __init__(self, library: Library, devices: DeviceList, listener: Listener) -> None:
        self._library, self._devices, self._listener = library, devices, listener
        self._preflight = Preflight()
        self._adapters, self._cache = AdapterStore(paths.adapters()), paths.home() / "cache"
        self.needs_constants: set[tuple[str, str]] = set()  # each model and device that could not switch adapters
        self._mounter: Mounter | None = None
        self._prompter: tuple[object, Prompter] | None = None

    async def plan(
        self, choice: Choice, outcome: Outcome, *, checked: bool, capture: bool, pid: int | None
    ) -> Plan | None:
        """None if the check stopped it; `outcome` then says why. `pid` is the worker that runs now, if any."""
        device = self._devices.resolve(choice.device)
        outcome.device = evidence.unconfirmed(device)
        if choice.device == "auto" and device.provider == "cpu" and self._devices.expects_gpu:
            outcome.notices.append("No DirectX 12 GPU was found, so the CPU does the work.")
        model = self._library.find(choice.model)
        outcome.model = model.name
        path = await in_thread(lambda report: self._library.prepare(model, device.provider, report), self._listener)
        if pid is None:
            self._listener(Progress("Loading the model"))
        clearance = await self._preflight.check(path, device, choice.context, pid)
        if checked and clearance.blocks(choice.force):
            outcome.status, outcome.stage, outcome.blocked = "error", "load", True
            outcome.findings = clearance.findings
            outcome.error = clearance.findings[0].evidence or clearance.findings[0].title
            outcome.context = clearance.context
            return None
        outcome.notices += [f"{f.title}. {f.evidence}" for f in clearance.findings if f.level == "corrected"]
        folder = clearance.folder or open_folder(path)
        mount, prompter = await in_thread(lambda _: self._read(model, folder, device, choice.adapter, clearance))
        return Plan(
            model.name, device, folder, prompter, _load_request(folder, device, clearance, mount, capture), mount
        )

    def _read(
        self, model: Model, folder: GenaiFolder, device: Device, adapter: str | None, clearance: Clearance
    ) -> tuple["Mount", "Prompter"]:
        from engine.adapters.mounting import Mount, Mounter
        from engine.chat.prompt import Prompter

        if self._prompter is None or self._prompter[0] != folder.stamp:
            self._prompter = folder.stamp, Prompter(folder.path)
        if clearance.estimate is None and adapter is None:  # a graph that we could not read; the runtime may
            return Mount(), self._prompter[1]
        self._mounter = self._mounter or Mounter(self._adapters, self._cache)
        constants = (model.name, device.key) in self.needs_constants or bool(os.environ.get("DMLCHAT_LORA_CONSTANTS"))
        return self._mounter.mount(model, folder, device.provider, adapter, constants), self._prompter[1]


def _load_request(
    folder: GenaiFolder, device: Device, clearance: Clearance, mount: "Mount", capture: bool
) -> protocol.Load:
    session: dict[str, Any] = {"log_severity_level": 0} if capture else {}
    if device.provider == "cpu":
        threads = folder.config.model.decoder.session_options.intra_op_num_threads
        session["intra_op_num_threads"] = usage.inference_threads() if threads is None else threads
        session |= WITHOUT_FP16_FUSION if mount.switchable else {}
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
    )
