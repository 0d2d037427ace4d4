"""Measure a model's speed on each device and backend, through chat's own code, and format the result for sharing."""

import dataclasses
import platform
import statistics
import time
from pathlib import Path

import msgspec

import engine
from engine.base.background import in_thread, off_loop
from engine.base.errors import UserError, describe
from engine.base.markdown import markdown_table
from engine.base.units import format_bytes
from engine.case import Backend, Case, DeviceInUse, Finding, ModelRef, Options, Outcome, Status
from engine.diagnostics.diagnoser import Diagnoser
from engine.events import Event, GpuMemory, ModelLoaded, Progress, Reporter
from engine.inference import outcome_text
from engine.inference.backend_choice import BACKEND_TITLES, DirectOnlyError
from engine.inference.host import ModelHost
from engine.models.entries import Model
from engine.models.library import Library
from engine.models.loop.refusal import UnsupportedGraphError
from engine.providers import usage
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.provider import unconfirmed
from engine.providers.table import provider_of
from engine.runtimes.store import is_current
from engine.shared_types import BackendName
from engine.worker import protocol

_WARM_UP = 40, 3  # prompt and reply tokens of an untimed first run, in which a GPU compiles its shaders
_FOLLOW_UP_TOKENS = 40  # what the next turn adds to the prompt
_ENOUGH_S = 20  # after this long on one device and backend, no further round begins


class Workload(msgspec.Struct, frozen=True):
    """How many tokens each round reads and writes, and the most rounds to run on a device."""

    prompt_tokens: int = 512
    output_tokens: int = 64
    rounds: int = 3


class Result(msgspec.Struct, kw_only=True):
    """The measurements on one device and backend, or why there are none.

    The speeds are medians over the rounds. The first token of the reply counts as prefill, not as decode.
    """

    device: DeviceInUse
    driver: str | None
    status: Status = "ok"
    error: str | None = None
    findings: list[Finding] = []
    runtime: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    rounds: int = 0
    load_seconds: float | None = None
    first_token_seconds: float | None = None
    prefill_tokens_per_second: float | None = None
    tokens_per_second: float | None = None
    peak_memory_bytes: int | None = None  # the most RAM that the worker used
    gpu_memory_bytes: int | None = None
    backend: BackendName | None = None
    is_unsupported: bool = False  # the backend cannot run this model's graph, and `error` says why
    next_turn_seconds: float | None = None  # until the first token, once a short message has been added to the prompt
    reused_tokens: int = 0  # how much of that turn's prompt came from the KV cache

    @property
    def label(self) -> str:
        backend = f", {BACKEND_TITLES[self.backend]}" if self.backend else ""
        return f"{self.device.name} ({provider_of(self.device).title}){backend}"


class Bench(msgspec.Struct, frozen=True):
    """The results of benchmarking one model, with one Result for each device, on the backend that was chosen."""

    model: str
    precision: str | None
    system: str
    results: list[Result]
    other_backends: list[Result] = []  # unless one backend was asked for

    @property
    def side_by_side(self) -> list[Result]:
        """All results, with each device's together."""
        order = {result.device.id: index for index, result in enumerate(self.results)}
        return sorted([*self.results, *self.other_backends], key=lambda result: order.get(result.device.id, 0))


async def run_bench(
    library: Library,
    devices: DeviceList,
    name: str,
    device: str | None,
    workload: Workload,
    report: Reporter,
    runtime: str | None = None,
    backend: Backend | None = None,
) -> Bench:
    """Measure the model `name` on `device` or, if that is None, on every device, starting with the default one.

    Without a `backend`, both are measured, beginning with the one that `auto` means. On another release of GenAI, only
    that is measured. Unload chat's model first, so that the two do not compete for memory.
    """
    model, first = library.find(name), devices.resolve(device or "auto", plugins=is_current(runtime))
    chosen = [first] if device else dict.fromkeys([first, *devices.usable(plugins=is_current(runtime))])
    results, others = [], []
    for each in chosen:
        results.append(await _Trial(library, devices, model, each, report, runtime, backend or "auto").run(workload))
        if backend is None and is_current(runtime) and results[-1].backend:
            other: Backend = "genai" if results[-1].backend == "direct" else "direct"
            others.append(await _Trial(library, devices, model, each, report, runtime, other).run(workload))
    system = f"DML Chat {engine.__version__} on {platform.platform(terse=True)}"
    return Bench(Path(model.name).name, model.entry.precision, system, results, others)


def bench_figures(result: Result) -> dict[str, str]:
    """Return a result's measurements as text, keyed by their column headings. A missing one is a dash."""

    def number(value: float | None, pattern: str) -> str:
        return pattern.format(value) if value else "–"

    return {
        "Load": number(result.load_seconds, "{:.2f} s"),
        "First token": number(result.first_token_seconds, "{:.2f} s"),
        "Next turn": number(result.next_turn_seconds, "{:.2f} s"),
        "Prefill": number(result.prefill_tokens_per_second, "{:,.0f} tok/s"),
        "Decode": number(result.tokens_per_second, "{:,.1f} tok/s"),
        "Peak RAM": format_bytes(result.peak_memory_bytes) if result.peak_memory_bytes else "–",
        "GPU memory": format_bytes(result.gpu_memory_bytes) if result.gpu_memory_bytes else "–",
    }


def bench_as_markdown(bench: Bench) -> str:
    """Return the results as Markdown that also reads well in a terminal.

    It is meant to be pasted in public, so it holds no paths, and no error text, which might contain one.
    """
    rows = [[result.label.replace("|", "\\|"), *bench_figures(result).values()] for result in bench.side_by_side]
    table = markdown_table(["Device", *bench_figures(bench.results[0])], rows, aligned=True)
    title = f"{bench.model}{f' ({bench.precision})' if bench.precision else ''}, {bench.system}"
    methods = (f"- {result.label}: {bench_method(result)}" for result in bench.side_by_side)
    return "\n".join([title, "", table, "", *methods])


def bench_method(result: Result) -> str:
    """Return a line that says how a result was measured and on what software, or why it was not."""
    if result.is_unsupported:
        return "Not measured. This backend cannot run the model."
    if result.status != "ok":
        return f"Not measured. {result.findings[0].title if result.findings else 'The run failed'}."
    software = ", ".join(filter(None, (result.runtime, result.driver and f"driver {result.driver}")))
    rounds = f"the median of {result.rounds} rounds" if result.rounds > 1 else "one round"
    workload = f"{result.prompt_tokens} tokens in and {result.output_tokens} out, {rounds}"
    if result.next_turn_seconds:
        workload += f"; the next turn reused {result.reused_tokens} tokens"
    return f"{workload}; {software}. {result.device.evidence}"


def without_shortcuts(request: protocol.Generate) -> protocol.Generate:
    """Change a request so that it reuses no cached prompt and never ends early, and every round does the same work."""
    return dataclasses.replace(followed_up(request, 0), reuse=False)


def followed_up(request: protocol.Generate, added_tokens: int) -> protocol.Generate:
    """Change a request so that it never ends early, and its prompt is longer, as the next turn's would be."""
    context = request.search["max_length"]
    tokens = (request.tokens + request.tokens[:added_tokens])[: max(context - 1, len(request.tokens))]
    return dataclasses.replace(request, tokens=tokens, search=request.search | {"min_length": context}, end_tokens=[])


class _Trial:
    """Measures the model on one device and backend, in a model host of its own."""

    def __init__(
        self,
        library: Library,
        devices: DeviceList,
        model: Model,
        device: Device,
        report: Reporter,
        runtime: str | None,
        backend: Backend,
    ) -> None:
        self._library, self._model, self._device, self._report, self._runtime = library, model, device, report, runtime
        self._host = ModelHost(library, devices, self._on_event, Diagnoser(library, devices))
        self._host.options.adjust = without_shortcuts
        self._result = Result(device=unconfirmed(device), driver=device.driver)
        self._backend, self._began_loading_s = backend, 0.0
        self._result.backend = None if backend == "auto" else backend

    async def run(self, workload: Workload) -> Result:
        try:
            await in_thread(
                lambda report: self._library.prepare(self._model, self._device.layout, report), self._report
            )
            await self._rounds(workload)
            if self._result.status == "ok" and self._backend == "direct":
                await off_loop(self._forget_failure)
        except (UserError, OSError) as error:
            self._result.status, self._result.error = "error", describe(error)
            self._result.is_unsupported = isinstance(error, UnsupportedGraphError | DirectOnlyError)
        finally:
            await self._host.close()
        return self._result

    async def _rounds(self, workload: Workload) -> None:
        label, result = f"Measuring {self._device.label}", self._result
        self._report(Progress(label, 0, workload.rounds + 2))
        if (warm_up := await self._reply(*_WARM_UP)) is None:
            return
        assert warm_up.context
        output_tokens = min(workload.output_tokens, warm_up.context // 2)
        prompt_tokens = min(workload.prompt_tokens, warm_up.context - output_tokens)
        outcomes: list[Outcome] = []
        started_s = time.monotonic()
        while len(outcomes) <= workload.rounds and time.monotonic() - started_s < _ENOUGH_S:
            self._report(Progress(label, len(outcomes) + 1, workload.rounds + 2))
            if (outcome := await self._reply(prompt_tokens, output_tokens)) is None:
                return
            outcomes.append(outcome)
        outcomes = outcomes[1:] or outcomes  # a GPU compiles for the first prompt of this length
        result.prompt_tokens, result.output_tokens = outcomes[0].prompt_tokens, outcomes[0].output_tokens
        result.rounds = len(outcomes)
        result.first_token_seconds = statistics.median(outcome.first_token_seconds or 0 for outcome in outcomes)
        result.prefill_tokens_per_second = result.prompt_tokens / result.first_token_seconds
        result.tokens_per_second = statistics.median(outcome.tokens_per_second or 0 for outcome in outcomes)
        result.peak_memory_bytes = (pid := self._host.worker_pid) and usage.peak_memory_bytes(pid)
        self._host.options.adjust = lambda request: followed_up(request, _FOLLOW_UP_TOKENS)
        if next_turn := await self._reply(prompt_tokens, 1):
            result.next_turn_seconds, result.reused_tokens = next_turn.first_token_seconds, next_turn.reused_tokens

    def _forget_failure(self) -> None:
        """The backend `direct` has just worked, so `auto` may try it again if it once failed here."""
        pairing = self._host.pairing()
        if (pick := pairing.pick()) and pick.after_failure:
            pairing.forget()

    async def _reply(self, prompt_tokens: int, output_tokens: int) -> Outcome | None:
        """Run one round and return its Outcome. If it fails, record why in the result and return None."""
        case = Case(
            runtime=self._runtime,
            backend=self._backend,
            device=self._device.key,
            model=ModelRef(self._model.name),
            options=Options(max_tokens=output_tokens, temperature=0),
            prompt_tokens=prompt_tokens,
        )
        outcome, result = await self._host.run(case), self._result
        result.device, result.backend = outcome.device or result.device, outcome.backend
        if outcome.status == "ok":
            return outcome
        result.status, result.error = (
            outcome.status,
            f"{outcome_text.outcome_headline(outcome)}: {outcome.exit or outcome.error}",
        )
        result.findings = outcome.findings
        return None

    def _on_event(self, event: Event) -> None:
        match event:
            case Progress(task="load"):  # the last of these comes just before the worker starts
                self._began_loading_s = time.perf_counter()
            case ModelLoaded():
                self._result.load_seconds = time.perf_counter() - self._began_loading_s
                self._result.runtime = event.runtime
            case GpuMemory(used_bytes):
                self._result.gpu_memory_bytes = max(used_bytes, self._result.gpu_memory_bytes or 0)
