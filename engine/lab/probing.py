"""What a probe found, as data and in words."""

from typing import Literal

import msgspec

from engine.case import Finding, Layer, LogLine, Optimization, Status
from engine.graphs.departure import as_percentage

ProbeStatus = Status | Literal["wrong", "invalid-input"]
_MOST_SHOWN_NODES = 12


class Trial(msgspec.Struct, frozen=True):
    """The result of running the whole graph on one device at one optimisation level."""

    device: str
    optimization: Optimization
    status: ProbeStatus
    result: str
    error: float | None = None  # relative to the CPU's result, if there is one and the error is finite


class NodeError(msgspec.Struct, frozen=True):
    """How far one node's output is from the CPU's, as a share of its size. None means that it is not finite."""

    node: str
    op_type: str
    error: float | None


class Probing(msgspec.Struct, kw_only=True):
    """All that a probe found. Its fields are those of the command's JSON output."""

    status: ProbeStatus = "ok"  # that of the device's first trial that did not pass
    trials: list[Trial] = []
    error: str | None = None
    node: str | None = None
    op_type: str | None = None
    inside: list[str] = []  # the If and Loop nodes that hold `node`, the innermost first
    input_shapes: dict[str, list[int]] = {}  # those of `repro`, or those that the CPU rejected
    repro: str | None = None  # the path of the smallest model that shows the fault, usually one operator
    repro_nodes: int = 0
    repaired: str | None = None  # the path of a repaired copy of the whole model
    repaired_error: float | None = None  # that copy's relative error, against the CPU's result for the original
    notices: list[str] = []
    inputs: dict[str, str] = {}  # the shape and the origin of each input that the whole model ran on
    tried_inputs: int = 0  # how many sets of inputs the CPU rejected, if it accepted none
    passed_over: str | None = None  # made-up inputs on which only the device failed, and which were not used
    runtime: str | None = None
    tolerance: float | None = None
    node_errors: list[NodeError] = []
    findings: list[Finding] = []
    layers: list[Layer] = []  # with capture on
    log: list[LogLine] = []  # likewise

    def sentences(self) -> list[str]:
        """Return the findings as sentences for the user."""
        inputs = "; ".join(f"{name} ({words})" for name, words in self.inputs.items()) or "none"
        error = self.error and " ".join(self.error.split())
        error = error and (error if len(error) <= 600 else f"{error[:200]} … {error[-400:]}")
        if self.status == "invalid-input":
            others = f" It also rejects the {self.tried_inputs - 1} other sets that were tried." * (
                self.tried_inputs > 1
            )
            return [
                "The CPU rejects the inputs, so no node is to blame.",
                f"The inputs were: {inputs}.{others}",
                f"The CPU said: {error}",
                "Give real inputs in an .npz file (--inputs), or the shapes that the model expects (--shape).",
            ]
        if self.status == "ok":
            is_made_up = any("made up" in words for words in self.inputs.values())
            caveat = " Real inputs can still overflow: give them in an .npz file (--inputs)." * is_made_up
            return [
                *(self.notices or ["It runs at every optimisation level."]),
                f"That rests on these inputs: {inputs}.{caveat}",
                *[
                    f"The device failed on an earlier guess, which the model may not be meant for: {self.passed_over}. "
                    "If it is, give that shape (--shape) to find the node."
                ]
                * bool(self.passed_over),
            ]
        repair = f"A repaired copy runs, within {as_percentage(self.repaired_error or 0)} of the CPU: {self.repaired}"
        lines = [
            self._blame(),
            error,
            f"The inputs were: {inputs}.",
            self.repro and f"{self._size()}: {self.repro}",
            self.repaired and repair,
        ]
        return [*filter(None, lines), *self.notices]

    def for_an_issue(self) -> list[str]:
        """Return what the runtime's maintainers need of the findings, without the paths of files."""
        levels = [f"On {t.device}, with graph optimisation '{t.optimization}': {t.result}" for t in self.trials]
        return [*filter(None, [self._blame(), self.repro and f"{self._size()}."]), *levels]

    def growing_errors(self) -> list[tuple[str, str, str]]:
        """Return the name, the operator and the error of each node at which the error at least doubles."""
        rows, largest = [], 0.0
        for each in self.node_errors:
            if each.error is None:
                rows.append((each.node, each.op_type, "not finite"))
                break
            if each.error > 2 * largest:
                rows.append((each.node, each.op_type, as_percentage(each.error)))
                largest = each.error
        return rows[-_MOST_SHOWN_NODES:]

    def _blame(self) -> str | None:
        place = "".join(f", inside {holder}" for holder in self.inside)
        return self.node and f"The node at fault is {self.node} ({self.op_type}){place}."

    def _size(self) -> str:
        shapes = ", ".join(f"{name} {shape}" for name, shape in self.input_shapes.items())
        size = (
            "That operator alone shows it" if self.repro_nodes == 1 else f"It takes {self.repro_nodes} nodes to show it"
        )
        return f"{size}, with {shapes}"
