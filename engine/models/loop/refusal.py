"""The error for a graph that the backend `direct` cannot run. It stands apart so that catching it imports no onnx."""

from engine.base.errors import UserError


class UnsupportedGraphError(UserError):
    """The direct backend cannot run a model. `why` is a sentence that gives the reason, without the next step."""

    def __init__(self, reason: str, *, genai_can: bool = True) -> None:
        self.why = f"The direct backend cannot run this model, because {reason}."
        super().__init__(f"{self.why} Choose the backend auto or genai." if genai_can else self.why)
