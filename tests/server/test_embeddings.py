"""Embedding models, from the hub to the vectors."""

import base64

import numpy as np
import pytest
from msgspec.structs import replace

from engine.base import UserError
from engine.case import Message
from tests.reference.encoders import CONTEXT, TEXTS, expected, write_encoder
from tests.support import case, on
from tests.support.models import edit_json
from tests.support.server import Talk


async def test_the_vectors_are_transformers_in_each_form_and_both_models_stay_loaded(clients, service):
    await Talk(clients, "chat", "tiny").say("Hi", max_tokens=1)
    chatting, create = service.host.worker_pid, clients.openai.embeddings.create

    floats = await create(model="encoder", input=TEXTS, encoding_format="float")
    packed = (await clients.post("/v1/embeddings", model="encoder", input=TEXTS, encoding_format="base64")).json()
    from_ollama = await clients.ollama.embed("encoder", TEXTS * 100)

    unpacked = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in packed["data"]]
    for vectors in [each.embedding for each in floats.data], unpacked, from_ollama.embeddings[-3:]:
        assert abs(np.array(vectors) - expected("bert")).max() < 1e-4
    assert floats.usage.prompt_tokens == sum(len(text.replace(" ", "")) + 2 for text in TEXTS)
    (short,) = (await create(model="encoder", input=TEXTS[0], dimensions=8, encoding_format="float")).data
    start = expected("bert")[0, :8]
    assert abs(short.embedding - start / np.linalg.norm(start)).max() < 1e-4
    assert service.host.worker_pid == chatting and service.embedder.worker_pid not in (None, chatting)

    long = "x" * CONTEXT
    too_long = await clients.post("/api/embed", model="encoder", input=["a", long])
    assert too_long.status_code == 400 and f"Text 2 has {CONTEXT + 2} tokens" in too_long.text
    cut, fitting = (await clients.ollama.embed("encoder", [long, long[2:]], truncate=True)).embeddings
    assert np.allclose(cut, fitting, atol=1e-6)
    for body in {"input": []}, {"input": [[1, 2]]}, {"input": "a", "dimensions": 33}, {"input": "a", "model": "tiny"}:
        assert (await clients.post("/v1/embeddings", **{"model": "encoder"} | body)).status_code == 400


async def test_a_pulled_encoder_pools_as_its_files_say_is_never_chats_model_and_can_be_reported(service, hub, tmp_path):
    hub.publish("owner/roberta", write_encoder(tmp_path / "roberta", "xlm-roberta"))
    question = on("auto", case("roberta", [Message("user", text) for text in TEXTS], task="embed"))

    model = await service.pull("owner/roberta", "cpu", lambda _: None)
    outcome = await service.embedder.run(question)

    assert abs(np.array(outcome.embeddings) - expected("xlm-roberta")).max() < 1e-4
    assert (model.entry.precision, service.default_model()) == ("fp32", None)
    filler = await service.embedder.run(replace(question, messages=[], prompt_tokens=500))  # as in a report
    assert (filler.status, filler.prompt_tokens) == ("ok", CONTEXT)
    await service.remove("roberta")
    assert service.embedder.worker_pid is None


@pytest.mark.parametrize(
    ("file", "change", "why"),
    [
        ("config.json", lambda config: config.update(hidden_act="relu"), "activation is relu"),
        ("config.json", lambda config: config.update(num_hidden_layers=3), "lacks the tensor encoder.layer.2"),
        ("modules.json", lambda modules: modules.append({"type": "models.Dense"}), "module of the kind Dense"),
        ("modules.json", lambda modules: modules[1].update(path="../elsewhere"), "it is not read"),
        ("1_Pooling/config.json", lambda pooling: pooling.update(pooling_mode_max_tokens=True), "pooling is max"),
    ],
)
async def test_an_encoder_that_would_give_other_vectors_is_refused(service, tmp_path, file, change, why):
    edit_json(write_encoder(tmp_path / "odd") / file, change)

    with pytest.raises(UserError, match=why):
        await service.add(tmp_path / "odd", "cpu", lambda _: None)
