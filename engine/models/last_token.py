"""Rewrite a graph from our converter so that it computes the logits of a prompt's last token only.

The other tokens' logits are a fifth of the work of reading a prompt for a small model. The rewrite is done to a copy at
load time, because old releases of the runtime, and other programs that open the folder, expect the logits of every
token.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_FLOAT = onnx.TensorProto.FLOAT


def applies_to(model: onnx.ModelProto) -> bool:
    """Return whether our converter made this graph and it still ends in the output layer, as the rewrite assumes."""
    return model.producer_name == "dmlchat" and model.graph.node[-1].name == "/lm_head/MatMul"


def keep_last_logits(model: onnx.ModelProto) -> None:
    """Change the graph in place so that its output layer sees only the last position, and gives fp32 logits."""
    graph, head = model.graph, model.graph.node[-1]
    graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), "last_position"))
    last = helper.make_node("Gather", [head.input[0], "last_position"], ["/lm_head/last"], "/lm_head/Last", axis=1)
    head.input[0] = last.output[0]
    graph.node.insert(len(graph.node) - 1, last)
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    if graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16:
        # GenAI would otherwise convert the logits to fp32 itself, in a second run.
        graph.node.append(helper.make_node("Cast", ["/lm_head/half"], head.output, "/lm_head/Widen", to=_FLOAT))
        head.output[0], graph.output[0].type.tensor_type.elem_type = "/lm_head/half", _FLOAT
