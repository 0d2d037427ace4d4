"""Probe on the CPU, whose fp16 overflows as a GPU's does. tests/wine/test_lab.py has DirectML's failures."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from engine.base.errors import UserError
from engine.case import BareGraph
from engine.graphs.departure import parse_tolerance
from engine.graphs.feeds import parse_shapes
from engine.lab.probe import Prober, graph_case
from tests.support import dmlchat, dmlchat_json
from tests.support.graphs import stored_in_fp16, write_graph, write_long_chain, write_squares


async def probe(job, path, sizes=(), **setup):
    return await Prober(job, graph_case(path, "cpu", setup=BareGraph(**setup))).run(path.parent / "out", dict(sizes))


def saved(path, *arrays, **named):
    np.savez(path, *arrays, **named)
    return str(path)


@pytest.fixture
def overflowing(tmp_path):
    middle = [
        helper.make_node("Exp", ["in"], ["positive"]),
        helper.make_node("MatMul", ["positive", "w"], ["big"], "grow"),
        *stored_in_fp16("big", "kept"),
        helper.make_node("Sin", ["kept"], ["out"]),
    ]
    constants = {"w": np.full((8, 8), 60000, np.float16), "reversed": np.arange(8)[::-1]}
    saving = {"save_as_external_data": True, "size_threshold": 100, "location": "m.onnx.data"}
    return write_long_chain(tmp_path / "m.onnx", middle, constants, 30, 20, np.float16, **saving)


def test_the_failing_node_is_cut_out_of_200_in_any_order(tmp_path):
    path = write_long_chain(tmp_path / "a model.onnx", [helper.make_node("Unheard", ["in"], ["out"])], {})
    model = onnx.load(path)
    model.graph.node.reverse()
    onnx.save(model, path)

    found = dmlchat_json("probe", path, "--device", "cpu", "--out", tmp_path / "out", status=1)
    again = dmlchat_json("probe", found["repro"], "--device", "cpu", "--out", tmp_path / "again", status=1)

    assert (found["status"], found["node"], found["op_type"]) == ("error", "out", "Unheard")
    assert found["input_shapes"] == {"in": [1, 3, 2, 4, 8]} and found["findings"][0]["id"] == "operator-schema"
    assert len(onnx.load(found["repro"]).graph.node) == 1 and "No Op registered" in again["error"]


async def test_sizes_are_searched_for_and_inputs_that_the_cpu_rejects_blame_no_node(job, tmp_path):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    common = write_graph(tmp_path / "a.onnx", nodes, {"x": ["?", "?"]}, {"w": np.ones((576, 2), np.float32)})
    odd = write_graph(tmp_path / "b.onnx", nodes, {"x": [None, None]}, {"w": np.ones((577, 2), np.float32)})

    found, rejected, given = (
        await probe(job, common),
        await probe(job, odd),
        await probe(job, odd, shapes={"x": [3, 577]}),
    )

    assert found.status == "ok" and "x (1x576, made up, from 0 to 1)" in found.sentences()[1]
    assert (rejected.status, rejected.node, rejected.trials) == ("invalid-input", None, [])
    assert "x (1x8, made up" in rejected.sentences()[1] and rejected.tried_inputs > 10
    assert given.status == "ok" and given.inputs["x"].startswith("3x577")


async def test_integers_that_are_out_of_range_are_tried_as_zeros(job, tmp_path):
    nodes = [helper.make_node("Gather", ["table", "x"], ["y"])]
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": [2]}, {"table": np.array([7])}, TensorProto.INT64)

    assert (await probe(job, path)).inputs == {"x": "2, made up, all 0"}


async def test_real_inputs_show_an_overflow_that_made_up_ones_miss(job, tmp_path):
    path = write_squares(tmp_path / "m.onnx")

    made_up = await probe(job, path)
    real = await probe(job, path, inputs=saved(tmp_path / "in.npz", x=np.full((2, 4), 282.8)))

    assert made_up.status == "ok" and "Real inputs can still overflow" in made_up.sentences()[1]
    assert (real.status, real.node, real.inputs) == ("wrong", "square", {"x": "2x4, from in.npz"})
    assert "y holds infinity where the CPU gives 282.8" in real.trials[0].result and "fp16 overflows" in real.error
    assert real.growing_errors()[-1] == ("square", "Mul", "not finite")


@pytest.mark.parametrize(("holder", "value", "node"), [("If", 300, "square"), ("Loop", 5, "square in round 3")])
async def test_the_node_inside_an_if_or_a_loop_is_named(job, tmp_path, holder, value, node):
    path = write_squares(tmp_path / "m.onnx", holder)

    found = await probe(job, path, inputs=saved(tmp_path / "in.npz", np.full((1, 4), value)))

    assert (found.node, found.op_type, found.repro_nodes) == (node, "Mul", 1)
    assert found.sentences()[0].endswith(f"({holder}).")


async def test_the_tolerance_decides_and_the_errors_are_listed_by_node(job, tmp_path):
    nodes = [helper.make_node("Add", ["x", "far"], ["there"], "go"), *stored_in_fp16("there", "kept")]
    nodes += [helper.make_node("Sub", ["kept", "far"], ["y"], "return")]
    constants = {"far": np.full(8, 300, np.float16), "reversed": np.arange(8)[::-1]}
    path = write_graph(tmp_path / "m.onnx", nodes, {"x": [1, 8]}, constants, TensorProto.FLOAT16)

    loose, strict = await probe(job, path), await probe(job, path, tolerance=parse_tolerance("1%"))

    assert loose.status == "ok" and 0.03 < loose.trials[0].error < 0.25 and "% of the CPU's" in loose.trials[0].result
    assert [row[0] for row in loose.growing_errors()] == ["go", "return"]
    assert (strict.status, strict.node) == ("wrong", "return")


async def test_an_overflow_is_traced_to_its_node_through_external_weights(job, overflowing):
    found = await probe(job, overflowing)

    assert (found.status, found.node) == ("wrong", "grow") and "fp16 overflows" in found.error
    onnx.checker.check_model(found.repro, full_check=True)


async def test_a_probe_writes_no_model_into_the_library(job, home, overflowing):
    with pytest.raises(UserError, match="DML Chat's own data"):
        await Prober(job, graph_case(overflowing, "cpu")).run(home / "models" / "out", {})

    assert not list(home.glob("models/**/*.onnx"))


async def test_inputs_that_cannot_be_used_say_why(job, tmp_path):
    path = write_squares(tmp_path / "m.onnx")
    (tmp_path / "text.npz").write_text("1 2 3")
    for setup, words in (
        ({"inputs": saved(tmp_path / "a.npz", z=np.ones(4))}, "no input of the model. Its inputs: x"),
        ({"inputs": saved(tmp_path / "b.npz", x=np.ones((1, 5)))}, r"float16 \[\?, 4\], which 1x5 does not fit"),
        ({"inputs": saved(tmp_path / "c.npz", x=np.array([print], object))}, "other than arrays of numbers"),
        ({"inputs": saved(tmp_path / "d.npz", x=np.full((1, 4), 1e9))}, "do not fit the input's type"),
        ({"inputs": str(tmp_path / "text.npz")}, "is damaged"),
        ({"inputs": str(tmp_path / "none.npz")}, "There is no file"),
        ({"shapes": {"z": [1]}}, "no input named z"),
        ({"shapes": {"x": [10**9, 4]}}, "pass the limit"),
    ):
        with pytest.raises(UserError, match=words):
            await probe(job, path, **setup)
    assert parse_shapes(["a=b = 1x576", "sr="]) == {"a=b": [1, 576], "sr": []}
    for parse, text in (parse_shapes, ["x=1xa"]), (parse_tolerance, "nan"), (parse_tolerance, "-1"):
        with pytest.raises(UserError, match="Write it like"):
            parse(text)


def test_a_probe_is_reported_replayed_elsewhere_and_varied(tmp_path, monkeypatch):
    path, inputs = write_squares(tmp_path / "m.onnx"), saved(tmp_path / "secret-name.npz", x=np.full((1, 4), 300))
    case, private, whole = (tmp_path / name for name in ("case.json", "private.zip", "whole.zip"))
    dmlchat_json("probe", path, "--device", "cpu", "--inputs", inputs, "--out", tmp_path, "--save-case", case, status=1)
    cells = dmlchat_json("matrix", case, "--vary", "optimization=none,all", status=1)["cells"]

    reported = dmlchat_json("report", "--out", private)
    dmlchat_json("report", "--out", whole, "--include-model", "whole", "--include-prompts")
    (tmp_path / "repro.py").write_bytes(zipfile.ZipFile(private).read("repro.py"))
    alone = subprocess.run([sys.executable, "-I", tmp_path / "repro.py", path, inputs], capture_output=True, text=True)
    monkeypatch.setenv("DMLCHAT_HOME", str(tmp_path / "another"))

    assert [cell["summary"] for cell in cells] == ["error in the result: it differs from the CPU's"] * 2
    assert reported["repeat"] == "reproduced" and "The node at fault is square (Mul)" in reported["issue"]
    assert "### ONNX Runtime Version or Commit ID" in reported["issue"] and "worker" not in reported["issue"].lower()
    assert "secret-name" not in str([zipfile.ZipFile(private).read(name) for name in reported["files"]])
    assert alone.returncode == 1 and "y has a relative error of" in alone.stderr
    assert "--include-model" in dmlchat_json("replay", private, status=1)["error"]
    assert "made-up ones" in dmlchat_json("replay", private, "--model", tmp_path)["notices"][0]
    assert dmlchat_json("replay", whole, status=1)["verdict"] == "reproduced"
    assert "Probe it instead" in dmlchat("shrink", whole).stderr and json.loads(case.read_text())["graph"]["shapes"]


def test_check_and_explain_point_from_a_bare_file_to_probe(tmp_path):
    path = write_squares(tmp_path / "m.onnx")

    for command in "check", "explain":
        done = dmlchat(command, path)
        assert done.returncode == 1 and "dmlchat probe" in done.stdout + done.stderr
