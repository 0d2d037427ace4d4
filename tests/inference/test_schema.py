"""A JSON schema holds even a model that writes gibberish."""

import json

import jsonschema
import pytest

from engine.case import Message
from engine.diagnostics.report_files import render_report
from engine.models.convert import convert
from tests.support import case, dmlchat, dmlchat_json, on
from tests.support.models import write_scripted_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {
        "secret-name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 3},
    },
    "required": ["secret-name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "Bär", None]}},
}


@pytest.mark.parametrize(("backend", "safety_checks"), [("direct", True), ("genai", True), ("genai", False)])
async def test_every_reply_follows_the_schema(service, tiny, backend, safety_checks):
    texts = set()
    for seed in range(12):
        options = {"max_tokens": 200, "temperature": seed / 4, "seed": seed, "guess_ahead": bool(seed % 2)}
        question = on(backend, case(tiny, json_schema=SCHEMA, **options))

        outcome = await service.host.run(question, safety_checks=safety_checks)

        assert (outcome.error, outcome.finish_reason) == (None, "end")
        jsonschema.validate(json.loads(outcome.text), SCHEMA)
        texts.add(outcome.text)
    assert len(texts) > 8


async def test_a_reply_that_was_cut_is_continued_within_the_schema_which_a_report_keeps_private(service, tiny):
    cut = await service.ask(on("direct", case(tiny, json_schema=SCHEMA, max_tokens=20)))
    messages = [Message("user", "Hello"), Message("assistant", cut.text)]

    rest = await service.ask(on("direct", case(tiny, messages, json_schema=SCHEMA, max_tokens=200, logprobs=1)))
    report = await service.report(service.run_to_report(), lambda _: None)

    jsonschema.validate(json.loads(cut.text + rest.text), SCHEMA)
    files = render_report(report, include_prompts=False)
    assert cut.finish_reason == "max_tokens" and not any(b"secret-name" in content for content in files.values())
    assert rest.logprobs and json.loads(files["report.json"])["original"]["logprobs"] == []


async def test_a_model_that_loves_whitespace_cannot_run_on_in_it(service, tmp_path):
    write_scripted_checkpoint(tmp_path / "source", "{ \n\t")
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")
    schema = {"const": {"a": [1]}, "x-guidance": {"whitespace_flexible": True, "whitespace_pattern": r"\s*"}}

    outcome = await service.ask(on("direct", case(tmp_path / "model", json_schema=schema, max_tokens=100)))

    assert outcome.text == '{"a": [1]}'


async def test_a_model_that_loves_digits_cannot_run_on_in_an_integer(service, tmp_path):
    write_scripted_checkpoint(tmp_path / "source", "[1" + "0" * 40 + "]")
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")
    schema = {"type": "array", "items": {"type": "integer", "minimum": 1}, "minItems": 1, "maxItems": 1}

    outcome = await service.ask(on("direct", case(tmp_path / "model", json_schema=schema, max_tokens=100)))

    assert 0 < json.loads(outcome.text)[0] < 2**53


def test_ask_and_chat_take_a_schema_file_as_notepad_saves_it(tiny, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-16")
    options = "--model", tiny, "--json-schema", file, "--min-p", 0.05, "--logprobs", 2, "--presence-penalty", 0.5

    asked = dmlchat_json("ask", "Hi", *options)
    chatted = map(json.loads, dmlchat("chat", *options, "--json", stdin=b"One\nTwo\n").stdout.splitlines())

    for outcome in asked, *chatted:
        jsonschema.validate(json.loads(outcome["text"]), SCHEMA)
        assert outcome["search"]["do_sample"] and len(outcome["logprobs"]) == outcome["output_tokens"]
    assert outcome["reused_tokens"] and asked["logprobs"][0]["token"] == "{" and len(asked["logprobs"][0]["top"]) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "uniqueItems"),
        ('{"$ref": "#/$defs/missing"}', "missing"),
        ('{"$ref": "other.json"}', "other.json"),
        ('{"type": "integer", "minimum": 5, "maximum": 1}', "Unsatisfiable"),
        ('{"type": "string", "format": "colour"}', "colour"),
        ('{"type": "object",', "schema.json"),
        ("[]", "schema.json"),
        pytest.param(json.dumps({"description": "x" * 2**18}), "limit of 256", id="large"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_model_runs(tmp_path, content, cause):
    (file := tmp_path / "schema.json").write_text(content)

    done = dmlchat("ask", "Hi", "--model", "none-such", "--json-schema", file)

    assert done.returncode == 2 and cause in done.stderr
