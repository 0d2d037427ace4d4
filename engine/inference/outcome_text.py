"""Describe an Outcome in words, in the same way in the window, the terminal and a report."""

from engine.case import Outcome
from engine.providers.table import provider_of

_STAGES = {
    "start": "while starting",
    "import": "while loading the runtime",
    "load": "while loading the model",
    "adapter": "while switching the adapter on",
    "generator": "while setting up the reply",
    "prefill": "while reading the prompt",
    "decode": "while writing the reply",
    "run": "while running",
    "result": "to match the CPU",
    "idle": "while idle",
}
WORKER_ENDED = "The worker process ended unexpectedly."  # which adds nothing to its exit status
_EVENTS = {"error": "The model failed", "crash": "The model crashed", "hang": "The model stopped responding"}


def outcome_headline(outcome: Outcome) -> str:
    """Return one sentence, without its full stop, that says what happened and at which stage."""
    if outcome.status == "ok":
        return "The run succeeded"
    if outcome.blocked:
        return "The model was not loaded"
    event = "The GPU was lost" if outcome.device_lost else _EVENTS[outcome.status]
    return f"{event} {_STAGES.get(outcome.stage, outcome.stage)}"


def program_headline(outcome: Outcome) -> str:
    """Do as `outcome_headline`, for the run of someone's own program."""
    event = {"ok": "ended normally", "error": "failed", "crash": "crashed", "hang": "was stopped"}[outcome.status]
    is_in_runtime = outcome.status != "ok" and outcome.stage not in ("start", "idle")
    stage = "while running the model" if outcome.stage == "run" else _STAGES.get(outcome.stage, "")
    return f"The program {event} {stage}" if is_in_runtime else f"The program {event}"


def outcome_facts(outcome: Outcome) -> dict[str, str]:
    """Return the details of a failure, each under its heading."""
    rows = {"Stage": outcome.stage}
    if outcome.device:
        rows["Device"] = f"{outcome.device.name} ({outcome.device.id})"
    if outcome.backend:
        rows["Backend"] = outcome.backend
    if outcome.exit:
        rows["Exit status"] = str(outcome.exit)
    if outcome.error and not outcome.blocked and outcome.error != WORKER_ENDED:
        rows["Error"] = outcome.error
    if outcome.crash and outcome.crash.code:
        rows["Fault"] = f"{outcome.crash.code} at {outcome.crash.module or 'no module'}+{outcome.crash.offset}"
    return rows


def ending(outcome: Outcome) -> str | None:
    """Return why a reply is shorter than the model would have made it, or None if it is not."""
    if outcome.status != "ok":
        return "Interrupted" if outcome.text else None
    reasons = {"stopped": "Stopped", "max_tokens": "Cut at the reply limit", "context": "Cut: the context is full"}
    return reasons.get(outcome.finish_reason or "")


def outcome_summary(outcome: Outcome) -> list[str]:
    """Return the parts of the line under a reply: why it ended early, if it did, and then its figures."""
    return [*filter(None, [ending(outcome)]), *figures(outcome)]


def figures(outcome: Outcome) -> list[str]:
    """Return what wrote a reply, where, and how fast."""
    device, speed, wait_s = outcome.device, outcome.tokens_per_second, outcome.first_token_seconds
    parts = [
        outcome.model and outcome.model + (f" + {outcome.adapter}" if outcome.adapter else ""),
        device and f"{device.name} ({provider_of(device).title})",
        speed and f"{speed:.1f} tok/s",
        wait_s and f"first token {wait_s:.2f} s",
    ]
    return [part for part in parts if isinstance(part, str)]
