"""The backend `direct` on the CPU, and how `auto` chooses a backend."""

import shutil

import numpy as np
import onnx
import psutil
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file, save_file

from engine.base.errors import UserError
from engine.events import ModelLoaded, Progress
from engine.inference import worker_client
from engine.inference.plan import Choice
from engine.inference.planner import Planner
from engine.lab.bench import Workload, run_bench
from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint
from engine.service import Service
from engine.worker import protocol
from engine.worker.backends.direct import rotation
from tests.reference import cases
from tests.support import case, dmlchat, dmlchat_json, on, until
from tests.support.models import edit_graph, edit_json, spoil_logits
from tests.support.reuse import chat_of
from tests.support.walk import MOVES, walk
from tests.support.worker import Worker

LONG = "The sea is wide. " * 10


def test_a_random_walk_gives_a_fresh_runs_logits_and_reads_no_token_twice(checkpoint):
    seen = walk(checkpoint, "cpu", 120)

    assert seen["logit_error"] < 1e-4 and seen["token_error"] < 1e-4 and seen["tokens"] > 300
    assert seen["most_read_again"] == 0 and seen["reused"] > 3000 and set(seen["moves"]) == set(MOVES)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.1, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 7}])
async def test_a_chat_gets_genais_replies_and_reads_only_what_is_new(service, quantised, options):
    texts, outcomes = [LONG], []
    for turn in range(3):
        outcomes.append(await service.ask(on("direct", case(quantised, chat_of(*texts), max_tokens=20, **options))))
        texts += [outcomes[-1].text, f"Turn {turn}"]
    again = await service.ask(on("direct", case(quantised, LONG, max_tokens=20, **options)))
    wanted = await service.host.run(
        case(quantised, chat_of(*texts[:-2]), max_tokens=20, **options), safety_checks=False
    )

    assert (outcomes[2].text, outcomes[2].search.keys()) == (wanted.text, wanted.search.keys())
    assert (outcomes[2].backend, wanted.backend) == ("direct", "genai")
    assert outcomes[0].reused_tokens == 0 and outcomes[2].reused_tokens >= outcomes[1].prompt_tokens
    assert (again.text, again.reused_tokens) == (outcomes[0].text, again.prompt_tokens - 1)


async def test_stop_in_a_prompt_keeps_the_model_and_what_was_read(service, events, tiny, monkeypatch):
    monkeypatch.setattr(worker_client, "STOP_GRACE_S", 0)  # as if each chunk took longer than Stop waits
    question = on("direct", case(tiny, "word " * 6000, context=32768))
    async with service.host.submit(question) as reply:
        await until(lambda: any(event.task == "prefill" and event.done for event in events.of(Progress)))
    stopped = await reply.outcome

    outcome = await service.ask(on("direct", case(tiny, "word " * 40, context=32768)))

    assert (stopped.finish_reason, stopped.output_tokens, outcome.status) == ("stopped", 0, "ok")
    assert len(events.of(ModelLoaded)) == 1 and outcome.reused_tokens >= 128


async def test_a_worker_that_never_answers_stop_is_replaced(service, events, tiny, monkeypatch):
    monkeypatch.setattr(worker_client, "CHUNK_PATIENCE_S", 0.5)
    async with service.host.submit(on("direct", case(tiny, max_tokens=None, context=100_000))) as reply:
        await until(lambda: reply.so_far().text)
        psutil.Process(service.host.worker_pid).suspend()

    outcome = await service.ask(on("direct", case(tiny, context=100_000)))

    assert outcome.status == "ok" and len(events.of(ModelLoaded)) == 2


@pytest.mark.parametrize("temperature", [0, 0.3])
async def test_guessing_ahead_gives_the_same_reply_in_fp32_up_to_the_end_of_the_context(service, tiny, temperature):
    question = on("direct", case(tiny, LONG, max_tokens=None, context=500, temperature=temperature, seed=3))

    plain, guessed = [
        await service.ask(replace(question, options=replace(question.options, guess_ahead=is_on, logprobs=0)))
        for is_on in (False, True)
    ]

    assert (guessed.text, guessed.finish_reason) == (plain.text, "context")
    differences = [abs(a.logprob - b.logprob) for a, b in zip(plain.logprobs, guessed.logprobs, strict=True)]
    assert 0 < max(differences) < 1e-3  # passes of several tokens round differently, which shows that there were some


@pytest.mark.parametrize(("precision", "limit"), [("int4", None), ("int8", None), ("int8", 63)])
async def test_quick_prefill_stays_close_under_an_adapter_and_with_outliers(
    service, tmp_path, monkeypatch, precision, limit
):
    write_tiny_checkpoint(source := tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    weights["model.layers.0.input_layernorm.weight"][5] *= 30
    for part in "qkv":
        weights[f"model.layers.0.self_attn.{part}_proj.weight"][:, 5] /= 30
    save_file(weights, source / "model.safetensors")
    convert(source, tmp_path / "model", "cpu", precision)
    adapter, logits = str(cases.write_adapter(tmp_path / "lora", "everything")), []
    if limit:  # as on a processor without VNNI
        monkeypatch.setattr(rotation, "largest_code", lambda _: limit)
    for is_quick in False, True:
        choice = Choice(str(tmp_path / "model"), "cpu", adapter, 256, backend="direct", quick_prefill=is_quick)
        plan = await Planner(service.library, service.devices).plan_for(choice)
        worker = Worker(protocol.decode(protocol.encode(plan.load)))
        worker.model.activate(plan.activation)
        worker.generate(list(range(3, 203)), max_tokens=2)
        logits.append(worker.prompt_logits)

    assert 0 < (logits[0] - logits[1]).std() < 0.12 * logits[0].std()


async def test_after_a_crash_the_reply_keeps_its_text_and_auto_means_genai_until_a_benchmark(service, tiny):
    async with service.host.submit(on("auto", case(tiny, max_tokens=None, context=100_000))) as reply:
        await until(lambda: reply.so_far().text)
        psutil.Process(service.host.worker_pid).kill()
        crashed = await reply.outcome
    reported = service.run_to_report()

    async with Service() as restarted:
        after = await restarted.ask(on("auto", case(tiny)))
    forced = await service.ask(on("direct", case(tiny)))
    bench = await run_bench(service.library, service.devices, str(tiny), "cpu", Workload(64, 4, 1), lambda _: None)

    assert (crashed.status, crashed.backend, reported.case.backend) == ("crash", "direct", "direct")
    assert crashed.text and "The next one uses GenAI" in crashed.notices[-1]
    assert (after.status, after.backend, forced.backend) == (
        "ok",
        "genai",
        "direct",
    ) and "failed" in after.backend_reason
    assert [(each.backend, each.status) for each in bench.side_by_side] == [("genai", "ok"), ("direct", "ok")]
    assert bench.other_backends[0].reused_tokens == 64 and bench.other_backends[0].next_turn_seconds
    assert (await service.ask(on("auto", case(tiny)))).backend == "direct"


async def test_logits_that_are_not_numbers_fail_the_reply(service, tiny, tmp_path):
    outcome = await service.ask(on("auto", case(spoil_logits(shutil.copytree(tiny, tmp_path / "model")))))

    assert (outcome.status, outcome.backend) == ("error", "direct") and "not finite" in outcome.error


def read_the_mask(graph):
    graph.node[-1].output[0] = "plain"
    graph.node.extend(
        [
            helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT),
            helper.make_node("ReduceMin", ["mask"], ["one"], keepdims=0),
            helper.make_node("Mul", ["plain", "one"], ["logits"]),
        ]
    )


async def test_a_graph_that_direct_cannot_run_says_why_and_auto_takes_genai(service, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_graph(folder, lambda model: read_the_mask(model.graph))

    outcome = await service.ask(on("auto", case(folder)))

    assert (outcome.status, outcome.backend) == ("ok", "genai") and "attention mask" in outcome.backend_reason
    with pytest.raises(UserError, match=r"reads the attention mask outside the attention\. Choose the backend"):
        await service.ask(on("direct", case(folder)))


def as_the_builder_makes_it(model):
    """Give the graph what those on the hub have: reshaped positions, an If on the mask's length, and a pruned head."""
    graph, op = model.graph, helper.make_node
    for name, value in ("long", np.int64(4096)), ("minus one", np.int64(-1)), ("axis", [1]), ("second", np.int64(1)):
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))

    def branch(source):
        result = helper.make_tensor_value_info(f"{source} chosen", TensorProto.FLOAT16, None)
        return helper.make_graph([op("Identity", [source], [result.name])], source, [], [result])

    for node in graph.node:
        if node.op_type == "RotaryEmbedding":
            node.input[1:3] = "reshaped", "cos"
    *body, head = graph.node
    first = [
        op("Shape", ["input_ids"], ["ids shape"]),
        op("Reshape", ["position_ids", "ids shape"], ["reshaped"]),
        op("Shape", ["attention_mask"], ["mask shape"]),
        op("Gather", ["mask shape", "second"], ["length"]),
        op("Greater", ["length", "long"], ["is long"]),
        op("If", ["is long"], ["cos"], then_branch=branch("sin_cache"), else_branch=branch("cos_cache")),
    ]
    last = [op("Gather", [head.input[0], "minus one"], ["row"], axis=1), op("Unsqueeze", ["row", "axis"], ["rows"])]
    head.input[0] = "rows"
    nodes = onnx.GraphProto(node=[*first, *body, *last, head])
    del graph.node[:]
    graph.node.extend(nodes.node)
    graph.output[0].type.tensor_type.shape.dim[1].dim_value, model.producer_name = 1, "onnxruntime-genai"


async def test_the_layouts_of_the_hubs_graphs_run_even_under_a_type_that_genai_lacks(service, checkpoint, tmp_path):
    convert(checkpoint, folder := tmp_path / "model", "dml", "fp32")
    wanted = await service.ask(on("direct", case(folder, LONG, logprobs=0)))
    await service.host.unload()
    edit_graph(folder, as_the_builder_makes_it)
    edit_json(folder / "genai_config.json", lambda config: config["model"].update(type="tomorrow", novelty=1))

    found = await service.ask(on("auto", case(folder, LONG, logprobs=0)))

    assert (found.error, found.backend, found.text) == (None, "direct", wanted.text)
    assert [each.logprob for each in found.logprobs] == pytest.approx([e.logprob for e in wanted.logprobs], abs=0.02)
    assert (await service.ask(case(folder))).status == "error"


def test_the_commands_take_a_backend_and_a_named_release_means_genai(tiny, tmp_path):
    path, own = tmp_path / "case.json", dmlchat_json("runtimes")["runtimes"][0]["version"]
    asked = dmlchat_json("ask", "Hi", "--model", tiny, "--max-tokens", 3, "--save-case", path)

    replayed, named = dmlchat_json("replay", path), dmlchat_json("replay", path, "--runtime", own)
    both = dmlchat_json("replay", path, "--runtime", own, "--backend", "direct")
    varied = dmlchat_json("matrix", path, "--runtimes", own, "--vary", "backend=direct,genai")
    releases = dmlchat_json("matrix", path, "--runtimes", own)
    edit_json(path, lambda saved: saved.pop("backend"))

    assert [each["backend"] for each in (asked, replayed, named, both)] == ["direct", "direct", "genai", "direct"]
    assert "the backend genai is used" in named["notices"][0] and both["notices"] == []
    assert [cell["outcome"]["backend"] for cell in varied["cells"] + releases["cells"]] == ["direct", "genai", "genai"]
    assert "the backend genai is used" in releases["notices"][0] and named["text"] == asked["text"]
    assert dmlchat_json("replay", path)["backend"] == "genai"
    assert "names no backend" in dmlchat("matrix", path, "--vary", "backend=fast").stderr
