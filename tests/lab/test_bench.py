import shutil

import pytest

from engine.models.convert import convert
from tests.support import dmlchat, dmlchat_json
from tests.support.models import make_too_new, write_scripted_checkpoint


def test_bench_writes_all_its_tokens_although_the_model_would_stop(tmp_path):
    write_scripted_checkpoint(tmp_path / "source", "Good day.")
    convert(tmp_path / "source", tmp_path / "model", "cpu", "fp32")

    found = dmlchat_json("bench", "--model", tmp_path / "model", "--device", "cpu")

    assert (found["prompt_tokens"], found["output_tokens"], found["rounds"]) == (512 - 64, 64, 3)  # its whole context
    assert found["prefill_tokens_per_second"] == pytest.approx(448 / found["first_token_seconds"])
    assert found["tokens_per_second"] > 0 and found["load_seconds"] > 0 and found["peak_memory_bytes"] > 2**24
    assert [result["device"]["provider"] for result in found["results"]] == ["cpu"]


def test_a_failure_is_explained_and_what_is_pasted_holds_no_path(tiny, tmp_path):
    make_too_new(folder := shutil.copytree(tiny, tmp_path / "private" / "model"))

    done = dmlchat("bench", "--model", folder, "--device", "cpu")

    assert done.returncode == 1 and "Fix:" in done.stderr
    assert "| Decode" in done.stdout and "Not measured" in done.stdout and "private" not in done.stdout


def test_bench_without_a_model_says_how_to_get_one():
    assert "models pull" in dmlchat_json("bench", status=1)["error"]
