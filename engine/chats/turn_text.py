"""Describe a saved reply or chat in words, in the same way in the window and in an export."""

import datetime
import json
import unicodedata

from engine.chats.records import ChatEntry, ToolUse, Turn
from engine.inference import outcome_text


def turn_summary(turn: Turn) -> list[str]:
    """Return the parts of the line under a reply: how it ended, if that was early, and what wrote it."""
    request, outcome = turn.request, turn.outcome
    if turn.is_rewritten:
        return ["Edited by you" if turn.reply else "The reply was deleted"]
    model = request.model + (f" + {request.adapter}" if request.adapter else "")
    ending = {"interrupted": "Interrupted", "writing": "Being written"}.get(turn.state)
    ending = ending or (outcome_text.ending(outcome) if outcome else None)
    return [*filter(None, [ending]), *(outcome_text.figures(outcome) if outcome else [model])]


def is_cut_short(turn: Turn) -> bool:
    """Return whether a reply ended before the model had finished it, and so can be continued."""
    return bool(turn.reply) and (
        turn.state == "interrupted" or bool(turn.outcome and outcome_text.ending(turn.outcome))
    )


def turn_details(turn: Turn) -> dict[str, str]:
    """Return all that was recorded about a reply, by heading. The options are those that the runtime was given."""
    request, outcome = turn.request, turn.outcome
    options, search = request.options, outcome.search if outcome else {}
    rows: dict[str, object] = {
        "Written": f"{local_time(turn.created)}, {turn.origin}",
        "Model": request.model,
        "Adapter": request.adapter or "none",
        "Device": f"{outcome.device.name} ({outcome.device.id})" if outcome and outcome.device else request.device,
        "Runtime": outcome and outcome.runtime,
        "Backend": outcome and outcome.backend,
        "System prompt": request.system,
        "Temperature": options.temperature,
    }
    if search.get("do_sample"):
        rows |= {"Temperature": search.get("temperature"), "Top-k": search.get("top_k"), "Top-p": search.get("top_p")}
    elif search:
        rows["Temperature"] = "0 (greedy)"
    rows |= {
        "Repetition penalty": options.repetition_penalty,
        "Min-p": options.min_p,
        "Presence penalty": options.presence_penalty,
        "Frequency penalty": options.frequency_penalty,
        "JSON schema": None if options.json_schema is None else "yes",
        "Guessing ahead": "on" if options.guess_ahead else None,
        "Quick prefill": "on" if options.quick_prefill else None,
        "Seed": options.seed,
        "Reply limit": options.max_tokens,
        "Stop strings": ", ".join(map(repr, options.stop)),
        "Context": outcome.context if outcome else options.context,
    }
    if outcome:
        rows["Tokens"] = f"{outcome.prompt_tokens:,} read, {outcome.output_tokens:,} written"
        rows["Speed"] = outcome.tokens_per_second and f"{outcome.tokens_per_second:.1f} tok/s"
    return {name: str(value) for name, value in rows.items() if value not in (None, "")}


def call_title(call: ToolUse) -> str:
    return _visible(call.name + (f" ({call.server})" if call.server else ""))


def call_arguments(call: ToolUse, indent: int | None = 2) -> str:
    """Return a call's arguments as JSON in which every character can be seen, since the user judges the call by it."""
    return "\n".join(map(_visible, json.dumps(call.arguments, ensure_ascii=False, indent=indent).split("\n")))


def _visible(text: str) -> str:
    return "".join(json.dumps(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cf", "Zl", "Zp") else c for c in text)


def local_time(timestamp: float) -> str:
    return f"{datetime.datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}"


def group_of(entry: ChatEntry, today: datetime.date) -> str:
    """Return the heading under which a chat is listed."""
    if entry.pinned:
        return "Pinned"
    day = datetime.date.fromtimestamp(entry.updated)
    recent = (0, "Today"), (1, "Yesterday"), (7, "Previous 7 days"), (30, "Previous 30 days")
    return next((name for days, name in recent if (today - day).days <= days), f"{day:%B %Y}")
