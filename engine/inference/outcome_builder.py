"""The one place where an Outcome is made.

The steps of a run each return what they found, as a value of their own. The builder collects those values, and can
make the Outcome of the run so far at any moment.
"""

from __future__ import annotations  # so that naming a type of `prompt` does not import the tokenizers

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine.case import Case, DeviceInUse, Finding, Outcome, TokenLogprobs
from engine.inference.plan import PreparedPrompt, PreparedTexts, Target
from engine.inference.preflight import Clearance
from engine.inference.verdicts import BackendPick
from engine.inference.worker_client import Observations, WorkerClient, WorkerError
from engine.providers.provider import unconfirmed
from engine.shared_types import FinishReason

if TYPE_CHECKING:
    from engine.prompt.prompter import Framing
    from engine.prompt.reply_parts import ReplyParts


@dataclass
class OutcomeBuilder:
    """What is known of one attempt at a run. A field is None until the run has got that far."""

    model: str | None = None  # as it was asked for
    first_notice: str | None = None  # why this is a second attempt
    target: Target | None = None
    backend: BackendPick | None = None
    context_from_memory: int | None = None
    clearance: Clearance | None = None
    is_blocked: bool = False
    prompt: PreparedPrompt | None = None
    texts: PreparedTexts | None = None  # in place of a prompt, if the task is to embed
    framing: Framing | None = None
    device: DeviceInUse | None = None  # as the worker was seen to use it
    adapter: str | None = None
    reused_tokens: int = 0
    text: str = ""
    parts: ReplyParts | None = None
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    embeddings: list[list[float]] = field(default_factory=list)
    failure: WorkerError | None = None
    refusal: str | None = None  # an error of our own, as opposed to the worker's
    observations: Observations = field(default_factory=Observations)
    findings: list[Finding] = field(default_factory=list)
    last_notices: list[str] = field(default_factory=list)
    output_tokens: int = 0
    thinking_tokens: int = 0
    _first_token_s: float | None = None
    _latest_token_s: float = 0.0

    def count_token(self, seconds: float) -> None:
        """Count a token that the worker wrote this many seconds after the request began."""
        self.output_tokens += 1
        self._first_token_s = seconds if self._first_token_s is None else self._first_token_s
        self._latest_token_s = seconds

    def build(self) -> Outcome:
        target, prompt, failure, seen = self.target, self.prompt, self.failure, self.observations
        blocking = self.clearance if self.is_blocked else None
        error = blocking.reason if blocking else str(failure) if failure else self.refusal
        decoding_s = self._latest_token_s - (self._first_token_s or 0)
        sized = prompt or self.texts or blocking
        inputs = [prompt.request.tokens] if prompt else self.texts.request.texts if self.texts else []
        return Outcome(
            status=failure.status if failure else "ok" if error is None else "error",
            stage="load" if blocking else seen.stage,
            text=self.text,
            finish_reason=self.finish_reason,
            model=target.model.name if target else self.model,
            runtime=target.runtime.name if target else None,
            device=self.device or (unconfirmed(target.device) if target else None),
            adapter=self.adapter,
            context=sized.context if sized else None,
            search=prompt.request.search if prompt else {},
            prompt_tokens=sum(map(len, inputs)),
            reused_tokens=self.reused_tokens,
            left_out=prompt.left_out if prompt else 0,
            output_tokens=self.output_tokens,
            first_token_seconds=self._first_token_s,
            tokens_per_second=(self.output_tokens - 1) / decoding_s if decoding_s > 0 else None,
            error=error,
            exit=failure.exit if failure else None,
            crash=seen.crash,
            blocked=self.is_blocked,
            device_lost=bool(failure and failure.device_lost),
            notices=self._notices(),
            findings=blocking.findings if blocking else self.findings,
            libraries=seen.libraries,
            layers=seen.layers,
            nodes=seen.nodes,
            log=seen.log,
            began_in_thinking=self.framing.begins_in_thinking if self.framing else None,
            backend=self.backend.name if self.backend else None,
            backend_reason=self.backend.reason if self.backend else None,
            logprobs=list(self.logprobs),
            thinking=self.parts.thinking if self.parts else "",
            answer=self.parts.answer if self.parts else "",
            tool_calls=list(self.parts.tool_calls) if self.parts else [],
            thinking_tokens=self.thinking_tokens,
            stop_string=self.stop_string,
            embeddings=self.embeddings,
        )

    def _notices(self) -> list[str]:
        steps = self.target, None if self.is_blocked else self.clearance, self.prompt, self.framing, self.failure
        during = (notice for step in steps if step for notice in step.notices)
        return [*filter(None, [self.first_notice]), *during, *self.last_notices]


def as_it_ran(case: Case, builder: OutcomeBuilder) -> Case:
    """Return a Case with what was chosen for it on this computer, so that a report or a replay repeats what ran."""
    options = replace(case.options, context=case.options.context or builder.context_from_memory)
    return replace(case, backend=builder.backend.name if builder.backend else case.backend, options=options)


def refused_outcome(message: str, model: str | None = None) -> Outcome:
    """Return the Outcome of a run that we refused before any worker saw it."""
    return OutcomeBuilder(model, refusal=message).build()


def worker_outcome(worker: WorkerClient, failure: WorkerError | None = None) -> Outcome:
    """Return the Outcome of a request that the lab sent straight to a worker, such as running a bare graph."""
    return OutcomeBuilder(failure=failure, observations=worker.observations(failure)).build()
