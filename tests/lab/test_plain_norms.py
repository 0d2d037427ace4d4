"""A model with fused fp16 norms can be copied into the library with plain ones. tests/wine shows that this mends it."""

import onnx

from engine.models.upkeep import damage_of_model
from tests.support.graphs import fuse_norms, write_loud_model


async def test_the_copy_is_listed_whole_and_the_model_stays_as_it_was(service, tmp_path):
    fused = fuse_norms(write_loud_model(tmp_path / "fused"))
    before = (fused / "model.onnx").read_bytes()
    await service.add(fused, "cpu", lambda _: None)

    copy = await service.spell_out_norms("fused", "cpu", lambda _: None)

    operators = {node.op_type for node in onnx.load(copy.path_for("dml") / "model.onnx").graph.node}
    assert not any("LayerNormalization" in operator for operator in operators)
    assert b"SkipSimplifiedLayerNormalization" in before and (fused / "model.onnx").read_bytes() == before
    assert copy in service.library.models() and not damage_of_model(copy)
