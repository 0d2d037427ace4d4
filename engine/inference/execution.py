"""Carry one Case through its steps: plan, check, load, activate the adapter, and generate.

Whatever the model or the worker does, however badly it ends, is recorded for the Outcome. What is wrong with the
request itself is raised as a UserError.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from engine.base.background import off_loop
from engine.case import Case
from engine.events import AdapterInUse, DevicesChanged, Listener, Progress, ProgressEnded
from engine.inference import backend_choice
from engine.inference.following import Part, ReplyFollower
from engine.inference.outcome_builder import OutcomeBuilder
from engine.inference.plan import Choice, Plan, PreparedPrompt
from engine.inference.planner import Planner
from engine.inference.supervisor import Placement, Supervisor
from engine.inference.verdicts import BackendPick
from engine.inference.worker_client import WorkerError
from engine.models.loop.refusal import UnsupportedGraphError
from engine.providers.device_list import DeviceList
from engine.providers.evidence import WrongDeviceError
from engine.providers.usage import available_ram_bytes
from engine.worker import protocol

_LOADING = Progress("Loading the model", task="load")
_NO_FP16 = "requires f16 but the device does not support it"  # the WebGPU plug-in's words
_PARKING_SHARE = 4  # parked KV caches may take one part in this many of the free memory


@dataclass
class HostOptions:
    """What applies to every run of a host. A change takes effect with the next run."""

    runtime: str | None = None  # the release for a Case that names none; None is the app's own
    capture: bool = False  # switch the debug layers and the verbose logs on
    minidump: Path | None = None  # where to write one, if the worker crashes with capture on
    parks_caches: bool = False  # for callers whose conversations take turns: see engine.worker.parking
    adjust: Callable[[protocol.Generate], protocol.Generate] = field(default=lambda request: request)  # for benchmarks


@dataclass(frozen=True)
class HostParts:
    """What all the executions of one host share."""

    devices: DeviceList
    planner: Planner
    supervisor: Supervisor
    options: HostOptions
    listener: Listener


class Execution:
    """The run of one Case, or without a Case only the loading of its model. A host runs one at a time.

    With `safety_checks`, as in chat, a model that would fail is not loaded, options that would kill the runtime are
    corrected, and a failure that a second attempt can avoid gets one. Without them, the Case runs exactly as written.
    """

    def __init__(self, parts: HostParts, choice: Choice, case: Case | None, *, safety_checks: bool = True) -> None:
        self.choice, self.builder = choice, OutcomeBuilder(choice.model)
        self._parts, self._case, self._safety_checks = parts, case, safety_checks
        self._planner, self._supervisor, self._tell = parts.planner, parts.supervisor, parts.listener
        self.on_part: Callable[[Part], None] = lambda _: None

    async def run(self) -> None:
        try:
            plan = await self._attempt()
            if self._safety_checks and plan and plan.device.has_fp16 and _NO_FP16 in str(self.builder.failure):
                self._parts.devices.do_without_fp16(plan.device)
                self._tell(DevicesChanged())
                plan = await self._attempt_again(
                    "WebGPU cannot compute in fp16 on this GPU, so the model runs in fp32."
                )
            if self._safety_checks and plan and (failure := self.builder.failure):
                if failure.device_lost and self.builder.observations.stage == "generator":  # lost while idle
                    await self._attempt_again("The GPU had been reset, so the model was loaded again.")
                elif self._may_be_the_adapters_fault(plan, failure):
                    await self._attempt_with_constants(plan)
            if self._safety_checks and self.choice.backend == "auto":
                await self._reconsider_backend()
        finally:
            self._tell(ProgressEnded())

    async def _attempt_again(self, why: str | None, backend: BackendPick | None = None) -> Plan | None:
        self.builder = OutcomeBuilder(self.choice.model, first_notice=why, backend=backend or self.builder.backend)
        return await self._attempt()

    async def _reconsider_backend(self) -> None:
        """After a failure, have `auto` leave `direct`, or turn to it for a model that GenAI cannot load."""
        builder = self.builder
        pick, target, failure = builder.backend, builder.target, builder.failure
        if pick is None or target is None:
            return
        if pick.name == "direct" and failure and pick != backend_choice.GENAI_CANNOT:
            if not str(failure).startswith("ConstraintError"):  # which the schema is to blame for
                await off_loop(lambda: target.pairing().remember_pick(backend_choice.DIRECT_FAILED))
                builder.last_notices.append(backend_choice.NEXT_USES_GENAI)
        elif pick.name == "genai" and not target.runtime.is_limited and self._genai_cannot_load():
            with contextlib.suppress(UnsupportedGraphError):
                await self._attempt_again(None, backend_choice.GENAI_CANNOT)
                if self.builder.device and not self.builder.failure:
                    self.builder.first_notice = "GenAI cannot run this model, so the direct backend does."
                    await off_loop(lambda: target.pairing().remember_pick(backend_choice.GENAI_CANNOT))
                    return
            self.builder = builder  # neither can, and GenAI's failure is the one that has known causes

    def _genai_cannot_load(self) -> bool:
        builder, failure = self.builder, self.builder.failure
        if builder.is_blocked and builder.clearance:
            blocking = [finding for finding in builder.clearance.findings if finding.level != "corrected"]
            return all((finding.id, finding.level) == ("config-parse", "warning") for finding in blocking)
        is_refusal = failure is not None and failure.status == "error" and not failure.device_lost
        return is_refusal and builder.observations.stage in ("import", "load")

    def _may_be_the_adapters_fault(self, plan: Plan, failure: WorkerError) -> bool:
        """Switching adapters on a GPU is untested upstream, so it may cause any failure before the first token."""
        if not (plan.mount.switchable and plan.device.is_gpu) or failure.device_lost or self.builder.output_tokens:
            return False
        stage = self.builder.observations.stage
        return failure.status == "error" or (failure.status == "crash" and stage in ("load", "adapter"))

    async def _attempt_with_constants(self, plan: Plan) -> None:
        """Try again with the adapter built into the graph, and remember to do so if that helps."""
        pairing = (plan.model, plan.device.key)
        self._planner.needs_constants.add(pairing)
        await self._attempt_again(
            "This GPU did not take a switchable adapter, so each change of adapter loads the model again."
        )
        if self.builder.build().status != "ok":  # so the adapter was not to blame
            self._planner.needs_constants.discard(pairing)
            self.builder.first_notice = None

    async def _attempt(self) -> Plan | None:
        """Return the plan that was tried, or None if the check refused the model."""
        builder, supervisor = self.builder, self._supervisor
        supervisor.cancel_reload()
        await refresh_devices(self._parts.devices, self._tell)
        builder.target = target = await self._planner.find(self.choice)
        await self._planner.convert(target, self._tell)
        if supervisor.worker_pid is None:
            self._tell(_LOADING)
        builder.backend = pick = builder.backend or await self._planner.pick(target, self.choice)
        choice = await self._planner.with_context(target, self.choice, supervisor.worker_pid)
        builder.context_from_memory = None if self.choice.context else choice.context
        builder.clearance = clearance = await self._planner.check(target, choice, supervisor.worker_pid, pick.name)
        if self._safety_checks and clearance.blocks(self.choice.force):
            builder.is_blocked = True
            await supervisor.unload()  # otherwise the model in use would no longer be the chosen one
            return None
        try:
            checks, capture = self._safety_checks, self._parts.options.capture
            plan = await self._planner.plan(target, choice, clearance, pick.name, safety_checks=checks, capture=capture)
        except UnsupportedGraphError as error:
            if self.choice.backend != "auto" or pick == backend_choice.GENAI_CANNOT:
                raise
            builder.backend = BackendPick("genai", error.why)
            return await self._attempt()
        if self._case and self._case.options.task == "embed":
            builder.texts = await plan.prepare_texts(self._case)
        elif self._case:
            builder.prompt = await plan.prepare(self._case)
            builder.framing = await off_loop(builder.prompt.prompter.framing, self._case.messages)
        await self._use_worker(plan)
        return plan

    async def _use_worker(self, plan: Plan) -> None:
        builder, supervisor = self.builder, self._supervisor
        try:
            placement = Placement(plan.model, plan.device, plan.runtime, plan.load, self._parts.options.minidump)
            await supervisor.settle()
            if not supervisor.holds(placement):
                self._tell(_LOADING)
                assert builder.backend
                await supervisor.load(placement, self._parts.devices.devices, builder.backend.reason)
            builder.device = supervisor.in_use
            await supervisor.activate(plan.activation)
            builder.adapter = plan.mount.adapter
            self._tell(AdapterInUse(plan.mount.adapter, as_constants=not plan.mount.switchable))
            if self._case and builder.prompt:
                await self._generate(builder.prompt, self._case)
            elif builder.texts:
                await self._embed(builder.texts.request)
            builder.last_notices += supervisor.take_memory_warning()
        except WorkerError as error:
            builder.failure = error
            if supervisor.worker:
                await supervisor.worker.wait_for_exit()  # its last lines of log come through another pipe
            if error.device_lost:
                await refresh_devices(self._parts.devices, self._tell, force=True)
        except WrongDeviceError as error:
            builder.refusal, builder.device = str(error), error.seen
        finally:
            if supervisor.worker:
                builder.observations = supervisor.worker.observations(builder.failure)

    async def _generate(self, prompt: PreparedPrompt, case: Case) -> None:
        options, supervisor = self._parts.options, self._supervisor
        assert supervisor.worker
        parking_bytes = available_ram_bytes(None) // _PARKING_SHARE if options.parks_caches else 0
        request = options.adjust(dataclasses.replace(prompt.request, parking_bytes=parking_bytes))
        follower = ReplyFollower(self.builder, case, request, self._tell, self.on_part, supervisor.worker.finish_early)
        try:
            follower.conclude((await supervisor.generate(request, follower.take)).reason)
        finally:
            follower.flush()

    async def _embed(self, request: protocol.Embed) -> None:
        vectors: dict[int, list[float]] = {}

        def take(response: protocol.Response) -> None:
            if isinstance(response, protocol.Embedded):
                vectors.update(zip(response.indices, response.vectors, strict=True))
                self._tell(Progress("Making embeddings", len(vectors), len(request.texts), task="prefill"))

        self.builder.finish_reason = (await self._supervisor.generate(request, take)).reason
        self.builder.embeddings = [vector for _, vector in sorted(vectors.items())]


async def refresh_devices(devices: DeviceList, listener: Listener, *, force: bool = False) -> None:
    """List the devices again if they may have changed, and tell the listener if they did."""
    if await off_loop(devices.refresh, force=force):
        listener(DevicesChanged())
