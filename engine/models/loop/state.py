"""Pack a decoder's small inputs into one, because each upload to a GPU makes its driver allocate a buffer.

engine.shared_types gives the layout of that input, which is called the state.
"""

import onnx

from engine.models.loop.editing import INT32, Nodes, declare, integers, prune, set_all
from engine.shared_types import SLOTS, STATE, LoopInput


def take_state(graph: onnx.GraphProto) -> None:
    """Replace the inputs of LoopInput with STATE, and with SLOTS, through which the graph finds the tokens in it."""
    op = Nodes(graph, "/state")
    header = [LoopInput.LAST, LoopInput.TOTAL, LoopInput.ROWS]
    op.several("Split", [*header], op("Gather", STATE, integers(0, 1, 2)), [1, 1, 1])
    op("Gather", STATE, SLOTS, output=LoopInput.TOKENS)
    op("Gather", STATE, op("Add", SLOTS, integers(1)), output=LoopInput.POSITIONS)
    own = [declare(STATE, INT32, "state_length"), declare(SLOTS, INT32, 1, "sequence_length")]
    set_all(graph.input, [*own, *(value for value in graph.input if value.name not in set(LoopInput))])
    set_all(graph.node, [*op.made, *graph.node])
    prune(graph)
