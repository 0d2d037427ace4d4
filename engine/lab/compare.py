"""Run the same tokens on a device and on the CPU, to catch garbage that comes without an error.

The device writes greedily through GenAI, as it does in a chat. The CPU then reads those very tokens, with the same
graph in fp32, so that one early difference does not make all later tokens differ.
"""

import dataclasses
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine.base.background import in_thread
from engine.base.errors import UserError
from engine.base.files import write_json
from engine.case import Case, Message, ModelRef, Options, Outcome, Status
from engine.events import Progress, Reporter
from engine.inference import outcome_text
from engine.inference.outcome_builder import worker_outcome
from engine.inference.plan import Choice, Plan, Planner
from engine.inference.worker_client import WorkerClient, WorkerError
from engine.lab.graphs import departure
from engine.lab.graphs.feeds import for_prompt
from engine.lab.graphs.graph import Graph, graph_of, name_of
from engine.lab.graphs.isolate import Isolator
from engine.lab.graphs.rewrites import FUSED_NORMS, widened, with_spelled_out_norms
from engine.lab.graphs.runs import GraphRunner
from engine.lab.job import Job
from engine.models.entries import SPELLED_OUT, Model, ModelEntry
from engine.models.folder import CONFIG_NAME, open_folder
from engine.models.hazards import require_safe
from engine.models.library import Library
from engine.models.names import TOKENIZER_FILES
from engine.providers import evidence
from engine.providers.devices import Device
from engine.runtimes.store import Runtime
from engine.worker import protocol

STEPS = 24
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


async def compare_with_cpu(job: Job, choice: Choice, *, steps: int = STEPS, find_node: bool = True) -> Comparison:
    """Generate up to `steps` tokens on the chosen device, and compare each step's logits with the CPU's.

    If they are wrong and `find_node` is set, the graph is also searched for the first node that departs.
    """
    choice = dataclasses.replace(choice, adapter=None, runtime=(await job.runtime(choice.runtime)).name)
    plan = await Planner(await job.library_for(choice.model), job.devices).plan_for(choice, job.report)
    graph = await in_thread(lambda _: graph_of(plan.folder))
    case = Case(model=ModelRef(choice.model), options=Options(temperature=0), messages=[Message("user", PROMPT)])
    request = (await plan.prepare(case)).request
    length = min(len(request.tokens) + steps + 1, plan.folder.config.model.context_length)
    prompt = request.tokens[: length - steps - 1]
    search = request.search | {"max_length": length, "repetition_penalty": 1.0}  # a penalty rewrites the logits
    result = Comparison(model=plan.model, device=plan.device.id)
    with tempfile.TemporaryDirectory(prefix="dmlchat-", ignore_cleanup_errors=True) as scratch:
        trace = protocol.Trace(prompt, steps, search, str(Path(scratch, "logits.npy")))
        try:
            job.report(Progress(f"Writing on {plan.device.name}"))
            tokens, seen = await _trace(job, plan.device, plan.runtime, plan.load, trace)
            job.report(Progress("Reading the same tokens on the CPU"))
            load = await in_thread(lambda _: _reference_load(plan, graph, Path(scratch, "fp32.onnx")))
            trace = dataclasses.replace(trace, steps=len(tokens), forced=tokens)
            _, expected = await _trace(job, job.devices.cpu, None, load, trace)
        except _FailedError as error:
            result.status, result.error = error.outcome.status, str(error)
            return result
    first_wrong = _measure(result, seen, expected, plan)
    if first_wrong is not None and find_node:
        await _find_node(job, result, graph, prompt + tokens[:first_wrong], plan.device)
    return result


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


async def _trace(
    job: Job, device: Device, runtime: Runtime | None, load: protocol.Load, trace: protocol.Trace
) -> tuple[list[int], NDArray[Any]]:
    """Run a trace in a new worker, and return its tokens and the logits of each step."""
    await job.admit(device)
    worker = WorkerClient(lambda _: None, runtime)
    try:
        await worker.load(load, device, job.devices.devices)
        traced = await worker.request(trace, protocol.Traced)
    except WorkerError as error:
        job.count(device, outcome := worker_outcome(worker, error))
        raise _FailedError(outcome, device.name) from error
    except evidence.WrongDeviceError as error:
        raise UserError(str(error)) from error
    finally:
        worker.kill()
    await worker.wait_for_exit()
    return traced.tokens, np.load(trace.file)


def _measure(result: Comparison, seen: NDArray[Any], expected: NDArray[Any], plan: Plan) -> int | None:
    """Fill in the figures of `result`, and return the first step at which the device is wrong by more than rounding.

    Return None if there is no such step, or if the CPU's own logits are not finite.
    """
    finite = np.isfinite(seen).all(-1) & np.isfinite(expected).all(-1)
    agrees = (seen.argmax(-1) == expected.argmax(-1)) & finite
    with np.errstate(invalid="ignore", divide="ignore"):  # an offset common to all logits changes no probability
        errors = (seen - expected).std(-1, dtype=np.float64) / np.maximum(expected.std(-1, dtype=np.float64), 1e-6)
    wrong = ~finite | (errors > departure.WRONG_FROM)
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
    async with GraphRunner(job) as runner:
        isolator = Isolator(runner, graph, feeds, device, "all", job.report)
        if not (departs := await isolator.departs(graph, feeds)):
            why = "the graph does not run without GenAI" if departs is None else "none departs until tokens are decoded"
            result.error = f"No node can be named: {why}."
            return
        index = await isolator.first_node(isolator.departs)
        result.node, result.op_type = name_of(graph.nodes[index]), graph.nodes[index].op_type
        result.error, result.overflow = await isolator.how_it_departs(index)
    result.repairable = result.op_type in FUSED_NORMS and with_spelled_out_norms(graph)[1] > 0
