"""Check once for each model, GPU and driver that the backends compute what the CPU does, and which is faster.

Chat runs this by itself, after its first message. It is what lets the backend `auto` mean `direct` on a GPU.
"""

import dataclasses
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import Case, ModelRef, Options, Outcome
from engine.diagnostics.last_run import Run
from engine.inference.backend_choice import GENAI_CANNOT
from engine.inference.plan import Choice, Plan
from engine.inference.preflight import Preflight
from engine.inference.verdicts import BackendPick, Pairing, SpotCheckResult
from engine.inference.worker_client import WorkerClient
from engine.lab.bench import followed_up
from engine.lab.compare import CONTEXT, Comparer, Comparison
from engine.lab.job import Job
from engine.models.folder import is_direct_only
from engine.models.library import Library
from engine.models.loop.refusal import UnsupportedGraphError
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.runtimes.store import is_current
from engine.shared_types import BackendName
from engine.worker import protocol

STEPS = 8
_TURN_TOKENS, _WRITTEN_TOKENS, _USUAL_REPLY_TOKENS = 32, 12, 128
_FP32_GROWTH = 3  # the CPU's copy holds the fp16 weights and their fp32 form
_QUANTISED_GROWTH = 1.5  # quantised weights stay as they are
_SPARE_SHARE = 0.2
_TOO_SLOW = "Checking the direct backend took too long for a command. The window checks it during a pause."


class SpotCheck:
    """The check for one choice of model and GPU. Making it, and all but `run`, waits for the disk."""

    def __init__(self, library: Library, devices: DeviceList, choice: Choice) -> None:
        self._library, self._devices = library, devices
        self._choice = dataclasses.replace(choice, adapter=None)
        self._device = devices.resolve(choice.device, plugins=is_current(choice.runtime))
        self._path = library.find(choice.model).path_for(self._device.layout)
        self.pairing = Pairing(self._path, self._device, choice.runtime)
        self.failure: Run | None = None  # of the backend `direct` in `run`, for a report
        self._turn_s: dict[BackendName, float] = {}

    def decides_backend(self) -> bool:
        """Return whether `auto` waits for this check."""
        if not (self._choice.backend == "auto" and self._device.is_gpu and is_current(self._choice.runtime)):
            return False
        return not is_direct_only(self._path) and ((pick := self.pairing.pick()) is None or not pick.is_final)

    def give_up(self, reason: str = _TOO_SLOW) -> None:
        """Leave `auto` with GenAI until the window runs the check, which has no limit of time."""
        self.pairing.remember_pick(BackendPick("genai", reason, is_final=False))

    async def run(self, in_use: BackendName, make_room: Callable[[], Awaitable[None]]) -> None:
        """Compare the backend `in_use` with the CPU, or both backends if `auto` waits for that, and store the verdicts.

        `make_room` unloads chat's model, and is called only if the GPU has no room for a second copy. A UserError says
        that the CPU has too little memory.
        """
        await self._find_room(make_room)
        with Job(self._library, self._devices, lambda _: None) as job:
            comparer = Comparer(job, STEPS)
            if not await off_loop(self.decides_backend):
                await self._compare(comparer, in_use)
                return
            genai = await self._compare(comparer, "genai", timed=True)
            try:
                pick = self._pick(await self._compare(comparer, "direct", timed=True), genai)
            except UnsupportedGraphError as error:
                pick = BackendPick("genai", error.why)
        await off_loop(self.pairing.remember_pick, pick)

    def _pick(self, direct: Comparison, genai: Comparison) -> BackendPick:
        if self.failure:
            how = "computed wrong results" if direct.status == "wrong" else "failed"
            return BackendPick("genai", f"The direct backend {how} in its check on this GPU.", after_failure=True)
        if direct.status != "ok":
            return BackendPick("genai", "The direct backend could not be checked, because the CPU's run failed.")
        if genai.status != "ok":
            return BackendPick("direct", "GenAI computed wrong results here.") if genai.tokens else GENAI_CANNOT
        ratio = self._turn_s["genai"] / self._turn_s["direct"]
        if ratio >= 1:
            return BackendPick("direct", f"It matched the CPU, and answered {ratio:.1f} times as fast as GenAI.")
        return BackendPick("genai", f"It answered {1 / ratio:.1f} times as fast as the direct backend.")

    async def _compare(self, comparer: Comparer, backend: BackendName, *, timed: bool = False) -> Comparison:
        async def time_it(worker: WorkerClient, plan: Plan) -> None:
            self._turn_s[backend] = await _time_a_turn(worker, plan)

        choice = dataclasses.replace(self._choice, backend=backend, context=CONTEXT)
        result = await comparer.compare(choice, time_it if timed else None)
        verdict = SpotCheckResult(result.status, result.agreed if result.tokens else str(result.error))
        await off_loop(self.pairing.remember_comparison, backend, verdict)
        if backend == "direct" and (outcome := comparer.failure_of(result)):
            self.failure = _run_of(choice, outcome)
        return result

    async def _find_room(self, make_room: Callable[[], Awaitable[None]]) -> None:
        async def budget_bytes(device: Device) -> float:
            known = await off_loop(provider_of(device).budget_bytes, device, None)
            return (known or device.memory_bytes) * (1 - _SPARE_SHARE)

        clearance = await Preflight().check(self._path, self._device, CONTEXT, asks_genai=False)
        if clearance.estimate is None:
            raise UserError("This model has no single graph that the CPU could run for comparison.")
        growth, cpu = _QUANTISED_GROWTH if clearance.is_quantised else _FP32_GROWTH, self._devices.cpu
        if clearance.estimate.total_bytes * growth > await budget_bytes(cpu):
            raise UserError(f"{cpu.name} has too little free memory for a second copy of the model.")
        # A GPU's budget does not show what another process holds, so the copy in chat's worker is counted too.
        if 2 * clearance.estimate.total_bytes > await budget_bytes(self._device):
            await make_room()


async def _time_a_turn(worker: WorkerClient, plan: Plan) -> float:
    """Return how long a usual reply to a later message would take, from the quickest later turn of a short chat.

    The first turn warms up, and any other may be slowed by another program.
    """
    plan, times = dataclasses.replace(plan, safety_checks=True), list[float]()

    def on_response(response: protocol.Response) -> None:
        times.extend([response.seconds] if isinstance(response, protocol.Token) else [])

    context = min(CONTEXT, plan.folder.config.model.context_length)
    options = Options(context=context, max_tokens=_WRITTEN_TOKENS, temperature=0)
    case = Case(model=ModelRef(plan.model), options=options, prompt_tokens=context // 2)
    request = (await plan.prepare(case)).request
    turns_s = []
    for turn in range(4):
        times.clear()
        await worker.generate(followed_up(request, _TURN_TOKENS * turn), on_response)
        turns_s.append(times[0] + (times[-1] - times[0]) / max(1, len(times) - 1) * _USUAL_REPLY_TOKENS)
    return min(turns_s[1:])


def _run_of(choice: Choice, outcome: Outcome) -> Run:
    case = replace(choice.as_case(), options=Options(context=choice.context, max_tokens=STEPS, temperature=0))
    return Run(case=case, outcome=outcome)
