"""Turn whatever ends a request badly into one kind of error, which each dialect then writes in its own shape."""

from engine import base, inference, prompt
from engine.base import UserError
from engine.case import Outcome

TOO_LONG = "context_length_exceeded"


class ApiError(Exception):
    """`code` is a word for programs, as in OpenAI's API, and `param` is the request's field that is to blame."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.sizes: tuple[int, int] | None = None  # of a prompt that is too long, and of the context


def invalid(param: str, problem: str) -> ApiError:
    """Return the error for a field with a wrong value. `problem` is what follows the field's name in the message."""
    return ApiError(400, f"{param} {problem}", "invalid_value", param)


def unsupported(param: str, what: str | None = None, step: str = "Leave it out.") -> ApiError:
    """Return the error for something that we cannot honour, and whose answer would be wrong if we ignored it."""
    return ApiError(
        400, f"This server does not support {(what or param)[:200]}. {step}", "unsupported_parameter", param
    )


def refuse_any(request: object, *fields: str) -> None:
    """Raise the error for the first of these fields that a request sets."""
    for name in fields:
        if getattr(request, name):
            raise unsupported(name)


def stopped() -> ApiError:
    return ApiError(503, "The model was ejected or the server was switched off. Send the request again.", "stopped")


def as_api_error(error: Exception) -> ApiError:
    """A request that can never work gets a status below 500, because clients send one that got a 500 again."""
    match error:
        case ApiError():
            return error
        case prompt.PromptTooLongError():
            (too_long := ApiError(400, str(error), TOO_LONG)).sizes = error.needed, error.context
            return too_long
        case prompt.OptionError():
            return invalid(error.option, error.problem)
        case UserError():
            return ApiError(400, str(error))
        case RecursionError():
            return ApiError(400, "The request's JSON is nested too deeply. Flatten it.")
        case OSError():
            return ApiError(500, base.describe(error))
    base.log_bug(error)
    return ApiError(500, f"DML Chat has a bug ({type(error).__name__}). Please send us a report: dmlchat report")


def failure_of(outcome: Outcome) -> ApiError | None:
    """Return the error for a run that failed or was stopped, with the causes that are known."""
    if outcome.status == "ok":
        return stopped() if outcome.finish_reason == "stopped" else None
    sentences = [
        inference.outcome_headline(outcome),
        str(outcome.exit or outcome.error or "")[:1000],
        *(f"{finding.title}. {finding.fix}" for finding in outcome.findings[:2]),
        "To report it, press Report in DML Chat's Server view, or run 'dmlchat report --out report.zip'",
    ]
    code = "model_not_loaded" if outcome.blocked else f"model_{outcome.status}"
    return ApiError(500, " ".join(f"{each.rstrip('. ')}." for each in sentences if each), code)
