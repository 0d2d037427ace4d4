"""Run the same tokens on a device and on the CPU, to catch garbage that comes without an error.

The device writes greedily through the chosen backend, as it does in a chat. The CPU then reads those very tokens, with
the model's own graph in fp32, so that one early difference does not make all later tokens differ.
"""

import contextlib
import dataclasses
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.files import write_json
from engine.case import WRONG_FROM, Case, DeviceInUse, Message, ModelRef, Options, Outcome, Status
from engine.events import Progress, Reporter
from engine.graphs.feeds import for_prompt
from engine.graphs.graph import Graph, graph_of, name_of
from engine.graphs.rewrites import FUSED_NORMS, widened, with_spelled_out_norms
from engine.graphs.runs import GraphRunner
from engine.inference import outcome_text
from engine.inference.outcome_builder import worker_outcome
from engine.inference.plan import Choice, Plan
from engine.inference.planner import Planner
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.lab.isolate import Isolator
from engine.lab.job import Job
from engine.models.entries import SPELLED_OUT, Model, ModelEntry
from engine.models.folder import CONFIG_NAME, open_folder
from engine.models.hazards import require_safe
from engine.models.library import Library
from engine.models.loop.building import LoopBuilder
from engine.models.lora.mounting import Mount
from engine.models.names import TOKENIZER_FILES
from engine.providers import evidence
from engine.providers.devices import CPU, Device
from engine.providers.provider import unconfirmed
from engine.providers.table import provider_named
from engine.runtimes.store import Runtime
from engine.shared_types import BackendName
from engine.worker import protocol

STEPS = 24
CONTEXT = 512
Afterwards = Callable[[WorkerClient, Plan], Awaitable[None]]
PROMPT = "Explain in a few sentences why the sky is blue, and what 12 times 12 is."


class FirstDifference(msgspec.Struct, frozen=True):
    """The first place in the reply at which the device and the CPU find different tokens likeliest."""

    position: int  # counted from 0, in the reply
    device: str
    cpu: str


class Comparison(msgspec.Struct, kw_only=True):
    """How a device's logits compare with the CPU's. Its fields are those of the command's JSON output."""

    status: Status | Literal["wrong"] = "ok"
    model: str
    device: str
    backend: BackendName = "genai"
    tokens: int = 0
    agreement: float = 0.0  # the share of the tokens at which both find the same token likeliest
    first_difference: FirstDifference | None = None
    logit_error: float | None = None  # the error at the worst finite step, as a share of the logits' spread
    nan: int = 0  # how many steps had a NaN among their logits
    infinite: int = 0  # how many had an infinity
    overflow: bool = False  # whether an overflow of fp16 explains what `node` does
    node: str | None = None  # the first node whose output departs from the CPU's
    op_type: str | None = None
    repairable: bool = False  # whether `copy_with_plain_norms` should cure it
    error: str | None = None

    @property
    def agreed(self) -> str:
        return f"{round(self.agreement * self.tokens)} of {self.tokens} tokens agree."

    def sentences(self) -> list[str]:
        """Return the findings as sentences for the user."""
        if self.status not in ("ok", "wrong"):
            return [f"It could not be compared. {self.error}"]
        first = self.first_difference
        lines = [
            f"{'It matches the CPU' if self.status == 'ok' else 'The result is wrong'}: {self.agreed}",
            first
            and f"Token {first.position + 1} is the first to differ: {first.device!r}, for the CPU's {first.cpu!r}.",
            self.logit_error is not None and f"The logits are off by at most {self.logit_error:.1%} of their spread.",
            bool(self.nan or self.infinite) and f"Steps with NaN: {self.nan}. Steps with infinities: {self.infinite}.",
            self.node and f"The first node to depart is {self.node} ({self.op_type}).",
            self.error,
            self.repairable and "A fused fp16 norm is to blame. A copy with the norms spelled out in fp32 should work.",
        ]
        return [line for line in lines if isinstance(line, str)]


class _FailedError(Exception):
    """A worker failed, so there is nothing to compare. `where` names its device."""

    def __init__(self, outcome: Outcome, where: str) -> None:
        super().__init__(f"{outcome_text.outcome_headline(outcome)}, on {where}: {outcome.exit or outcome.error}")
        self.outcome = outcome


async def compare_with_cpu(job: Job, choice: Choice, *, steps: int = STEPS) -> Comparison:
    """Generate up to `steps` tokens on the chosen device, and compare each step's logits with the CPU's.

    If they are wrong, the graph is also searched for the first node that departs.
    """
    return await Comparer(job, steps, find_node=True).compare(choice)


class Comparer:
    """Compares one model with the CPU. If two backends write the same tokens, the CPU reads them only once."""

    def __init__(self, job: Job, steps: int, *, find_node: bool = False) -> None:
        self._job, self._steps, self._finds_node = job, steps, find_node
        self._references: dict[tuple[int, ...], NDArray[Any]] = {}
        self._seen = Outcome()  # of the device's worker in the latest comparison

    async def compare(self, choice: Choice, afterwards: Afterwards | None = None) -> Comparison:
        """`afterwards` may use the device's worker once it has written, and a failure in it counts as the device's."""
        job = self._job
        choice = dataclasses.replace(choice, adapter=None, runtime=(await job.runtime(choice.runtime)).name)
        planner = Planner(await job.library_for(choice.model), job.devices)
        await planner.convert(target := await planner.find(choice), job.report)
        context = min(CONTEXT, (await off_loop(open_folder, target.path)).config.model.context_length)
        plan = await planner.plan_for(dataclasses.replace(choice, context=context), job.report)
        graph = await off_loop(graph_of, plan.folder)
        case = Case(model=ModelRef(choice.model), options=Options(temperature=0), messages=[Message("user", PROMPT)])
        request = (await plan.prepare(case)).request
        length = min(len(request.tokens) + self._steps + 1, context)
        prompt = request.tokens[: length - self._steps - 1]
        search = request.search | {"max_length": length, "repetition_penalty": 1.0}  # a penalty rewrites the logits
        result = Comparison(model=plan.model, device=plan.device.id, backend=plan.load.backend)
        with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as scratch:
            trace = protocol.Trace(prompt, self._steps, search, str(Path(scratch, "logits.npy")))
            try:
                tokens, seen = await self._write(plan, trace, afterwards)
                expected = await self._reference(plan, graph, dataclasses.replace(trace, forced=tokens), Path(scratch))
            except _FailedError as error:
                result.status, result.error = error.outcome.status, str(error)
                return result
        first_wrong = _measure(result, seen, expected, plan)
        if plan.is_direct and first_wrong is None and (seen[range(len(tokens)), tokens] < seen.max(-1)).any():
            result.status, result.error = "wrong", "The device chose tokens that its own logits do not favour."
        if first_wrong is not None and plan.folder.is_direct_only:
            result.error = "No node can be named: the graph runs only inside DML Chat's own decode loop."
        elif first_wrong is not None and self._finds_node:
            await _find_node(job, result, graph, prompt + tokens[:first_wrong], plan.device)
        return result

    def failure_of(self, result: Comparison) -> Outcome | None:
        """Return an Outcome for a report if, in the latest comparison, the device failed or was wrong."""
        if result.status == "wrong":
            return replace(self._seen, status="error", error=" ".join(result.sentences()))
        return self._seen if self._seen.status != "ok" else None

    async def _write(
        self, plan: Plan, trace: protocol.Trace, afterwards: Afterwards | None
    ) -> tuple[list[int], NDArray[Any]]:
        self._job.report(Progress(f"Writing on {plan.device.label}"))
        if plan.is_direct:  # in two chunks, so that the second has to attend to the KV cache
            trace = dataclasses.replace(trace, chunk_tokens=(len(trace.tokens) + 1) // 2)
        names = {"model": plan.model, "runtime": plan.runtime.name, "backend": plan.load.backend}
        try:
            async with _loaded(self._job, plan.device, plan.runtime, plan.load) as (worker, in_use):
                traced = await worker.request(trace, protocol.Traced)
                self._seen = replace(worker_outcome(worker), device=in_use, **names)
                if afterwards:
                    await afterwards(worker, plan)
        except _FailedError as error:
            self._seen = replace(error.outcome, device=unconfirmed(plan.device, "The check failed."), **names)
            raise
        return traced.tokens, np.load(trace.file)

    async def _reference(self, plan: Plan, graph: Graph, trace: protocol.Trace, scratch: Path) -> NDArray[Any]:
        """Return the CPU's logits for the trace's forced tokens, through GenAI if that can run the model."""
        assert trace.forced is not None
        if (key := tuple(trace.forced)) not in self._references:
            self._job.report(Progress("Reading the same tokens on the CPU"))
            trace = dataclasses.replace(trace, steps=len(key))
            load = await off_loop(_reference_load, plan, graph, scratch / "fp32.onnx")
            needs_direct = plan.folder.is_direct_only
            try:
                if not needs_direct:
                    await self._trace_on_cpu(load, trace)
            except _FailedError as error:
                if not (needs_direct := plan.is_direct and error.outcome.stage in ("import", "load")):
                    raise
            if needs_direct:
                await self._trace_on_cpu(await off_loop(_on_direct, load, plan, scratch), trace)
            self._references[key] = np.load(trace.file)
        return self._references[key]

    async def _trace_on_cpu(self, load: protocol.Load, trace: protocol.Trace) -> None:
        async with _loaded(self._job, self._job.devices.cpu, None, load) as (worker, _):
            await worker.request(trace, protocol.Traced)


def copy_with_plain_norms(library: Library, model: Model, provider: str, report: Reporter) -> Model:
    """Add to the library a copy of a model whose fused fp16 norms are computed by plain operators in fp32.

    The model itself is not changed.
    """
    require_safe(folder := open_folder(model.path_for(provider)))
    graph, count = with_spelled_out_norms(graph_of(folder))
    if not count:
        raise UserError(f"{model.name} has no fused fp16 norms, so there is nothing to spell out.")
    with library.staging.job(f"norms of {model.name}", report) as job:
        report(Progress("Writing the repaired model"))
        target = job.work / "home" / SPELLED_OUT
        graph.save(target / "model.onnx", staged=True)
        for file in filter(Path.exists, (folder.path / each for each in TOKENIZER_FILES)):
            shutil.copyfile(file, target / file.name)
        config = folder.safe_config()
        config["model"]["decoder"]["filename"] = "model.onnx"
        write_json(target / CONFIG_NAME, config)
        entry = ModelEntry(folder=SPELLED_OUT, fingerprint=uuid.uuid4().hex)  # so that it matches no other copy
        return library.install(target.parent, None, f"{Path(model.name).name[:60]}-fp32-norms", entry, report)


def _reference_load(plan: Plan, graph: Graph, path: Path) -> protocol.Load:
    """Write an fp32 copy of the graph to `path`, and return the request that loads it on the CPU."""
    path.write_bytes(widened(graph).model.SerializeToString())
    return protocol.Load(str(graph.folder), config=plan.load.config or plan.folder.safe_config(), graph=str(path))


def _on_direct(load: protocol.Load, plan: Plan, scratch: Path) -> protocol.Load:
    """Return the request that loads the same fp32 graph on the backend `direct`."""
    assert load.graph and plan.load.loop
    mount, context = Mount(graph=Path(load.graph)), plan.load.loop.context
    loop = LoopBuilder(scratch).build(plan.folder, mount, provider_named(CPU), context)
    return protocol.Load(load.folder, backend="direct", loop=loop)


@contextlib.asynccontextmanager
async def _loaded(
    job: Job, device: Device, runtime: Runtime | None, load: protocol.Load
) -> AsyncIterator[tuple[WorkerClient, DeviceInUse]]:
    """Give a new worker that holds the model, and end it afterwards. Its failure is raised as a _FailedError."""
    await job.admit(device)
    worker = WorkerClient(lambda _: None, runtime)
    try:
        yield worker, (await worker.load(load, device, job.devices.devices))[0]
    except WorkerError as error:
        job.count(device, outcome := worker_outcome(worker, error))
        raise _FailedError(outcome, device.label) from error
    except evidence.WrongDeviceError as error:
        raise UserError(str(error)) from error
    finally:
        worker.kill()
    await worker.wait_for_exit()


def _measure(result: Comparison, seen: NDArray[Any], expected: NDArray[Any], plan: Plan) -> int | None:
    """Fill in the figures of `result`, and return the first step at which the device is wrong by more than rounding.

    Return None if there is no such step, or if the CPU's own logits are not finite.
    """
    finite = np.isfinite(seen).all(-1) & np.isfinite(expected).all(-1)
    agrees = (seen.argmax(-1) == expected.argmax(-1)) & finite
    with np.errstate(invalid="ignore", divide="ignore"):  # an offset common to all logits changes no probability
        errors = (seen - expected).std(-1, dtype=np.float64) / np.maximum(expected.std(-1, dtype=np.float64), 1e-6)
    wrong = ~finite | (errors > WRONG_FROM)
    result.status = "wrong" if wrong.any() else "ok"
    result.tokens, result.agreement = len(seen), float(agrees.mean())
    result.nan, result.infinite = (int(test(seen).any(-1).sum()) for test in (np.isnan, np.isinf))
    result.logit_error = float(errors[finite].max()) if finite.any() else None
    if not agrees.all():
        at = int(agrees.argmin())
        result.first_difference = FirstDifference(at, _likeliest(seen[at], plan), _likeliest(expected[at], plan))
    if not np.isfinite(expected).all():
        result.error = "The CPU's fp32 logits are not finite either, so the weights are damaged. Get the model again."
        return None
    return int(wrong.argmax()) if wrong.any() else None


def _likeliest(logits: NDArray[Any], plan: Plan) -> str:
    """Return the text of the likeliest token, or a placeholder if there is none to show."""
    if np.isnan(logits).any():
        return "[NaN]"
    return plan.prompter.decode([token := int(logits.argmax())]) or f"[id {token}]"


async def _find_node(job: Job, result: Comparison, graph: Graph, tokens: list[int], device: Device) -> None:
    """Search for the first node that departs from the CPU while the graph reads `tokens`, and note it in `result`."""
    job.report(Progress("Searching the graph"))
    feeds = for_prompt(graph, tokens)
    async with GraphRunner(job.devices, job) as runner:
        isolator = Isolator(runner, graph, feeds, device, "all", job.report)
        if not (departs := await isolator.departs(graph, feeds)):
            why = "the graph does not run without GenAI" if departs is None else "none departs until tokens are decoded"
            result.error = f"No node can be named: {why}."
            return
        index = await isolator.first_node(isolator.departs)
        result.node, result.op_type = name_of(graph.nodes[index]), graph.nodes[index].op_type
        result.error, result.overflow = await isolator.how_it_departs(index)
    result.repairable = result.op_type in FUSED_NORMS and with_spelled_out_norms(graph)[1] > 0
