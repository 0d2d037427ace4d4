"""Find inputs that a graph accepts. A graph seldom says which sizes it can take, so the CPU is asked."""

import dataclasses
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import BareGraph
from engine.events import Progress, Reporter
from engine.graphs.feeds import Shapes, Sizing, bytes_of, filling_of, shapes_for, spelled, values_for
from engine.graphs.graph import Graph, Tensors
from engine.graphs.real_inputs import read_inputs
from engine.graphs.runs import GraphRun, GraphRunner

# What models of text, images and sound commonly take.
_SIZES = 8, 32, 48, 64, 128, 224, 256, 512, 576, 1024, 288, 16000, 4, 3, 2, 1
_MOST_GUESSED_BYTES, _MOST_FURTHER_GUESSES, _PATIENCE_S = 2**26, 5, 120


@dataclass(frozen=True)
class Fitted:
    """The inputs that a graph is run on, and the CPU's result for them."""

    setup: BareGraph  # with the shape of every input
    feeds: Tensors
    reference: GraphRun
    in_words: dict[str, str]  # the shape and the origin of each input
    tried: int = 1
    passed_over: str | None = None  # an earlier guess, which the CPU accepted and the device did not

    @property
    def is_rejected(self) -> bool:
        """Whether the CPU loads the graph but refuses these inputs, in which case no device is to blame."""
        return (self.reference.outcome.status, self.reference.outcome.stage) == ("error", "run")

    def listing(self) -> str:
        return "; ".join(f"{name} ({words})" for name, words in self.in_words.items()) or "none"


async def fit_inputs(
    runner: GraphRunner,
    graph: Graph,
    setup: BareGraph,
    sizes: Mapping[str, int],
    report: Reporter,
    suits: Callable[[Fitted], Awaitable[bool]] | None = None,
) -> Fitted:
    """Return the first inputs that the CPU accepts or, if there are none, the first that were tried.

    What `setup` gives is kept, and so are `sizes`, which are for free dimensions by their names. The CPU also accepts
    sizes that a model was never meant for, such as an image that is smaller than a pooling window. So if `suits` says
    that a device fails on a guess, a few further guesses are tried, and one that suits it is preferred.
    """
    real = await off_loop(read_inputs, Path(setup.inputs), graph) if setup.inputs else {}
    given = setup.shapes | {name: list(array.shape) for name, array in real.items()}
    if clash := next((name for name in real if setup.shapes.get(name, given[name]) != given[name]), None):
        raise UserError(
            f"{clash} is {spelled(given[clash])} in {setup.inputs}, but was given another shape. Drop that."
        )
    guesses, began_s = list(_guesses(graph, given, sizes, setup.integers, real)), time.monotonic()
    rejected, unsuited = list[Fitted](), list[Fitted]()
    for shapes, integers in guesses:
        report(Progress("Looking for inputs that the model accepts" if len(guesses) > 1 else "Running it on the CPU"))
        feeds = await off_loop(values_for, graph, shapes, integers) | real
        reference, chosen = await runner.reference(graph, feeds), replace(setup, shapes=shapes, integers=integers)
        if reference.outcome.stage in ("start", "import"):
            raise UserError(f"ONNX Runtime cannot start: {reference.outcome.error} Run 'dmlchat doctor'.")
        fitted = Fitted(chosen, feeds, reference, _in_words(graph, chosen, real))
        if reference.ok and (suits is None or len(guesses) == 1 or await suits(fitted)):
            return dataclasses.replace(fitted, passed_over=unsuited[0].listing() if unsuited else None)
        if not (reference.ok or rejected or unsuited or fitted.is_rejected):
            return fitted  # the graph cannot even be loaded
        kept = unsuited if reference.ok else rejected
        kept.append(kept[0] if kept else fitted)  # only the first is needed, and the others take memory
        if len(unsuited) > _MOST_FURTHER_GUESSES or time.monotonic() - began_s > _PATIENCE_S:
            break
    return unsuited[0] if unsuited else dataclasses.replace(rejected[0], tried=len(rejected))


def _guesses(
    graph: Graph, given: Shapes, sizes: Mapping[str, int], integers: int, real: Tensors
) -> Iterator[tuple[Shapes, int]]:
    """Yield different shapes for the inputs, each with a value for the made-up integers, the likeliest first."""
    usual = [each for n in _SIZES for each in (Sizing(1, n, n), Sizing(1, n, n, channels=3), Sizing(1, 1, n))]
    sizings = [*usual, *(Sizing(n, n, n) for n in _SIZES), *(Sizing(n) for n in (2, 3, 4))]
    has_integers = any(filling_of(value, [1], 1) == 1 for value in graph.inputs if value.name not in real)
    seen: list[tuple[Shapes, int]] = []
    for value, sizing in itertools.product([integers, 0] if has_integers else [integers], sizings):
        shapes = shapes_for(graph, given, sizes, sizing)
        is_modest = not seen or bytes_of(graph, shapes) <= bytes_of(graph, seen[0][0]) + _MOST_GUESSED_BYTES
        if (shapes, value) not in seen and is_modest:
            seen.append((shapes, value))
            yield shapes, value


def _in_words(graph: Graph, setup: BareGraph, real: Tensors) -> dict[str, str]:
    described = {}
    for value in graph.inputs:
        filling = filling_of(value, shape := setup.shapes[value.name], setup.integers)
        made = {"random": "from 0 to 1", "counting": "counting from 0"}.get(str(filling), f"all {filling}")
        origin = f"from {Path(str(setup.inputs)).name}" if value.name in real else f"made up, {made}"
        described[value.name] = f"{spelled(shape)}, {origin}"
    return described
