"""Decide which backend runs a Case. `auto` uses `direct` on a GPU only once it has been seen to work there."""

from collections.abc import Callable

from engine.base.errors import UserError
from engine.case import Backend
from engine.inference.verdicts import BackendPick, Pairing
from engine.providers.devices import Device
from engine.runtimes.store import Runtime

BACKEND_TITLES = {"direct": "Direct", "genai": "GenAI"}
UNCHECKED = BackendPick("genai", "The direct backend has not been checked on this GPU yet.", is_final=False)
DIRECT_FAILED = BackendPick("genai", "The direct backend failed with this model here.", after_failure=True)
GENAI_CANNOT = BackendPick("direct", "GenAI cannot run this model.")
NEXT_USES_GENAI = (
    "This reply came from the direct backend, DML Chat's own decode loop. The next one uses GenAI instead. A report of "
    "this failure would help us."
)


class DirectOnlyError(UserError):
    """The backend `genai` was asked for a model that it cannot run."""


def pick_backend(
    wanted: Backend, pairing: Callable[[], Pairing], device: Device, runtime: Runtime, *, is_direct_only: bool
) -> BackendPick:
    """Return the backend to try. For `auto` this reads the stored verdicts, so call it off the event loop."""
    if is_direct_only and (wanted == "genai" or (wanted == "auto" and runtime.is_limited)):
        raise DirectOnlyError(
            "ONNX Runtime GenAI cannot run this model: only DML Chat's own decode loop knows its kind of layers. "
            "Choose the backend auto or direct, with the app's own runtime."
        )
    if is_direct_only:
        return GENAI_CANNOT
    if wanted != "auto":
        return BackendPick(wanted, "It was asked for by name.")
    if runtime.is_limited:
        return BackendPick("genai", f"A release of GenAI was named: {runtime.name}.")
    return pairing().pick() or (UNCHECKED if device.is_gpu else BackendPick("direct", "It is the default on the CPU."))


def on_named_release(wanted: Backend, release: str | None = None) -> str | None:
    """Return the notice for a Case that runs on GenAI because a release was named, or None if it chose GenAI."""
    if wanted == "genai":
        return None
    named = f"The release {release} of GenAI was named" if release else "Releases of GenAI were named"
    return f"{named}, so the backend genai is used in place of {wanted}."
