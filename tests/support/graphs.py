"""Small ONNX graphs with one real fault each."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint
from tests.support.models import edit_graph


def write_graph(path, nodes, inputs, constants=(), kind=TensorProto.FLOAT, opset=17, **saving):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info("y", kind, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(constants).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path, **saving)
    return path


def write_long_chain(path, middle, constants, count=200, at=137, dtype=np.float32, **saving):
    """`count` nodes on a tensor of (batch, 3, 2, 4, 8). `middle` takes "in" to "out", from the place `at` on."""
    random, nodes, constants, x = np.random.default_rng(1), [], dict(constants), "x"
    while len(nodes) < count:
        index = len(nodes)
        if index == at:
            nodes[-1].output[0] = "in"
            nodes += middle
            x = "out"
            continue
        kind = ("Add", "Tanh", "Mul")[index % 3]
        if kind != "Tanh":
            constants[f"c{index}"] = random.uniform(0.8, 1.3, 8).astype(dtype) * (1 if kind == "Mul" else -0.4)
        nodes.append(helper.make_node(kind, [x, f"c{index}"][: 1 + (kind != "Tanh")], [x := f"t{index}"], f"n{index}"))
    nodes[-1].output[0] = "y"
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return write_graph(path, nodes, {"x": ["batch", 3, 2, 4, 8]}, constants, kind, **saving)


def write_loud_model(folder, provider="dml"):
    """A sound model whose activations reach thousands, as SmolLM2's do. Their squares do not fit into fp16."""
    write_tiny_checkpoint(source := folder.with_name(f"{folder.name}-source"))
    weights = load_file(source / "model.safetensors")
    for name, array in weights.items():
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            array *= 1000
    save_file(weights, source / "model.safetensors")
    convert(source, folder, provider, "fp32")
    return folder


def fuse_norms(folder):
    """Lay a DirectML conversion's norms out as Microsoft's builder does: fused, and with the sums, in fp16."""

    def change(model):
        graph, nodes, residual = model.graph, [], None
        by_name, weights = {node.name: node for node in graph.node}, {t.name: t for t in graph.initializer}
        stems = {name.removesuffix("/Square") for name in by_name if name.endswith("/Square")}
        for node in graph.node:
            stem, _, step = node.name.rpartition("/")
            if node.name == "/model/embed_tokens/Cast":
                residual = node.input[0]
            elif stem not in stems:
                nodes.append(node)
            elif step == "CastOut":
                gain = weights[by_name[f"{stem}/Gain"].input[1]]
                gain.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(gain).astype(np.float16), gain.name))
                if branch := by_name.get(f"{stem}/CastIn"):
                    operands, residual = [residual, branch.input[0], gain.name], f"{stem}/sum"
                    outputs, kind = [node.output[0], "", "", residual], "SkipSimplifiedLayerNormalization"
                    nodes.append(helper.make_node(kind, operands, outputs, stem, domain="com.microsoft", epsilon=1e-6))
                else:
                    kind = "SimplifiedLayerNormalization"
                    nodes.append(helper.make_node(kind, [residual, gain.name], node.output, stem, epsilon=1e-6))
        graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))

    edit_graph(folder, change)
    return folder


def stored_in_fp16(x, y):
    """Two nodes that undo each other. Without them, the CPU would go on in fp32, and nothing would overflow."""
    return [
        helper.make_node("Gather", [x, "reversed"], [f"{x}/reversed"], axis=-1),
        helper.make_node("Gather", [f"{x}/reversed", "reversed"], [y], axis=-1),
    ]


def add_overflow(folder, name="/extra/Grow"):
    """Scale the last layer's output past fp16's range, and back again. In fp32 that changes nothing."""

    def change(model):
        graph = model.graph
        at = next(i for i, node in enumerate(graph.node) if node.name == "/lm_head/MatMul")
        x, graph.node[at].input[0] = graph.node[at].input[0], "back"
        graph.initializer.append(numpy_helper.from_array(np.full(128, 40000, np.float16), "huge"))
        graph.initializer.append(numpy_helper.from_array(np.arange(128)[::-1], "reversed"))
        for node in reversed(
            [
                helper.make_node("Mul", [x, "huge"], ["grown"], name),
                *stored_in_fp16("grown", "same"),
                helper.make_node("Div", ["same", "huge"], ["back"], "/extra/Shrink"),
            ]
        ):
            graph.node.insert(at, node)

    edit_graph(folder, change)
    return folder


def write_squares(path, holder=None, rounds=3):
    """An fp16 model whose node "square" overflows for inputs above 256. `holder` puts it into an If or a Loop."""
    half = TensorProto.FLOAT16
    inner = [
        helper.make_node("Abs", ["in"], ["size"], "size"),
        helper.make_node("Mul", ["size", "size"], ["big"], "square"),
        *stored_in_fp16("big", "kept"),
    ]
    root = [helper.make_node("Sqrt", ["kept"], ["out"], "root")]
    constants, declare = {"reversed": np.arange(4)[::-1]}, helper.make_tensor_value_info
    if holder == "If":
        then = helper.make_graph([*inner, *root], "then", [], [declare("out", half, None)])
        other = helper.make_graph(
            [helper.make_node("Neg", ["in"], ["minus"])], "else", [], [declare("minus", half, None)]
        )
        nodes = [helper.make_node("If", ["yes"], ["y"], "choice", then_branch=then, else_branch=other)]
        constants["yes"] = np.array(True)
    elif holder == "Loop":
        inputs = [
            declare("i", TensorProto.INT64, []),
            declare("go", TensorProto.BOOL, []),
            declare("carried", half, None),
        ]
        inner[0].input[0] = "carried"
        outputs = [declare("on", TensorProto.BOOL, []), declare("kept", half, None)]
        body = helper.make_graph([helper.make_node("Identity", ["go"], ["on"]), *inner], "body", inputs, outputs)
        nodes = [helper.make_node("Loop", ["rounds", "yes", "in"], ["y"], "loop", body=body)]
        constants |= {"rounds": np.array(rounds), "yes": np.array(True)}
    else:
        nodes = [*inner, *root, helper.make_node("Abs", ["out"], ["y"])]
    return write_graph(path, [helper.make_node("Neg", ["x"], ["in"]), *nodes], {"x": ["?", 4]}, constants, half)
