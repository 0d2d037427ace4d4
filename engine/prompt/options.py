"""Turn a Case's options into the runtime's search options, and refuse or correct values that would crash it."""

import json
import math
from typing import Any

from msgspec.structs import asdict, replace

from engine.base.errors import UsageError
from engine.base.settings import Settings
from engine.case import SEED_LIMIT, Options
from engine.models.folder import Config
from engine.models.names import DEFAULT_CONTEXT
from engine.models.traits import Defaults
from engine.prompt.schema import grammar_for
from engine.prompt.tool_calls import function_of

DEFAULT_TEMPERATURE, DEFAULT_TOP_K, DEFAULT_TOP_P = 0.6, 50, 0.9
MOST_STOPS, LONGEST_STOP = 16, 200
TOOLS_LIMIT_CHARACTERS = 1_000_000
_COLDEST = 1e-4  # dividing the logits by a lower temperature overflows, so that counts as greedy


class OptionError(UsageError):
    """An option is out of range. `option` is its field in Options, so that a front end can use its own label."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(f"{option.replace('_', '-')} {problem}")
        self.option, self.problem = option, problem


def validate(options: Options) -> None:
    """Raise a UsageError if an option has a value that can never work."""
    rules = (
        ("context", 2, math.inf, "at least 2"),
        ("max_tokens", 1, math.inf, "at least 1"),
        ("temperature", 0, 100, "from 0 (greedy) to 100"),
        ("top_k", 0, math.inf, "0 (no limit) or more"),
        ("top_p", 0, 1, "from 0 to 1"),
        ("repetition_penalty", 0.1, 10, "from 0.1 to 10, where 1 is none"),
        ("min_p", 0, 1, "from 0 to 1"),
        ("presence_penalty", -2, 2, "from -2 to 2, where 0 is none"),
        ("frequency_penalty", -2, 2, "from -2 to 2, where 0 is none"),
        ("logprobs", 0, 20, "from 0 to 20"),
        ("seed", 0, SEED_LIMIT - 1, f"from 0 to {SEED_LIMIT - 1}"),
    )
    for name, low, high, allowed in rules:
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            raise OptionError(name, f"is {value}, but must be {allowed}. Change it and try again.")
    if len(options.stop) > MOST_STOPS or any(not 0 < len(stop) <= LONGEST_STOP for stop in options.stop):
        raise UsageError(f"Give at most {MOST_STOPS} stop strings, each of 1 to {LONGEST_STOP} characters.")
    if options.json_schema is not None:
        grammar_for(options.json_schema)
    if options.tools:
        _validate_tools(options.tools)
    if unknown := set(options.must_call) - {function_of(tool)["name"] for tool in options.tools or []}:
        raise UsageError(f"The tool '{min(unknown)[:100]}' has to be called, but is not among the tools. Add it there.")


def _validate_tools(tools: list[dict[str, Any]]) -> None:
    try:
        size = len(json.dumps(tools))
    except RecursionError:
        size = TOOLS_LIMIT_CHARACTERS + 1
    if size > TOOLS_LIMIT_CHARACTERS:
        raise OptionError("tools", f"take more than {TOOLS_LIMIT_CHARACTERS:,} characters, the limit. Offer fewer.")
    functions = map(function_of, tools)
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise OptionError("tools", 'must each be like {"type": "function", "function": {"name": …}}. Correct them.')


def with_defaults(options: Options, defaults: Defaults) -> Options:
    """Return the options with a model's own defaults in place of those that the user left open."""
    own = asdict(defaults.sampling) | {"context": defaults.context}
    return replace(options, **{name: value for name, value in own.items() if getattr(options, name) is None})


def with_speed_settings(options: Options, settings: Settings) -> Options:
    """Return the options with the app's two settings that speed up the CPU, and that can change a reply."""
    return replace(options, guess_ahead=settings.guess_ahead or None, quick_prefill=settings.quick_prefill or None)


def context_for(wanted: int | None, config: Config) -> int:
    """Return the context length to use: `wanted` if it is set, or else the default, up to the model's limit."""
    return wanted or min(DEFAULT_CONTEXT, config.model.context_length)


def search_options(options: Options, config: Config, needs_shared_buffer: bool = False) -> dict[str, Any]:
    """Return the runtime's search options, from the user's options, the model's own settings and our defaults.

    Every option that matters is set explicitly, so that nothing harmful is inherited from genai_config.json.
    """
    model, own = config.model, config.search
    context = context_for(options.context, config)
    # A model's own settings count only if it asks for sampling; otherwise they are the builder's placeholders.
    temperature = _first(options.temperature, own.temperature if own.do_sample else None, DEFAULT_TEMPERATURE)
    top_k = _first(options.top_k, min(_first(own.top_k if own.do_sample else None, DEFAULT_TOP_K), model.vocab_size))
    top_p = _first(options.top_p, own.top_p if own.do_sample else None, DEFAULT_TOP_P)
    asked = own.do_sample or {options.temperature, options.top_k, options.top_p, options.min_p} != {None}
    samples = asked and temperature >= _COLDEST and top_p > 0 and top_k != 1

    search: dict[str, Any] = {
        "max_length": context,
        "min_length": 0,
        "batch_size": 1,
        "num_beams": 1,
        "num_return_sequences": 1,
        "do_sample": samples,
        "temperature": temperature if samples else 1.0,
        "top_k": (top_k if top_k > 0 else model.vocab_size) if samples else 1,
        "top_p": min(top_p, 1.0) if samples else 1.0,
        "random_seed": options.seed,
    }
    if options.repetition_penalty is not None:
        search["repetition_penalty"] = options.repetition_penalty
    if options.share_buffer is not None:
        search["past_present_share_buffer"] = options.share_buffer
    elif needs_shared_buffer:
        search["past_present_share_buffer"] = True
    return search


def make_safe(search: dict[str, Any], config: Config) -> list[str]:
    """Lower the context and top-k in `search`, in place, to the model's limits. Return a notice for each change."""
    notices = []
    for key, name, limit, why in (
        ("max_length", "The context", config.model.context_length, "the model's limit"),
        ("top_k", "top-k", config.model.vocab_size, "the size of the vocabulary"),
    ):
        if search[key] > limit:
            notices.append(f"{name} was lowered from {search[key]:,} to {limit:,}, {why}.")
            search[key] = limit
    return notices


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)
