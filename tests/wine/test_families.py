"""The families on the real DirectML, against transformers and with no node on the CPU."""

import os

import pytest

from tests.reference import families
from tests.support.families import QUANTISED, on_device, wrong_on_gpu

# Between them, these have every block that DirectML's graphs are made of. A model takes seconds to compile here.
_SOME = ["phi4-mini", "lfm3", "gemma4-vision", "qwen3.5-vision"]
_DENSE = [name for name in families.NAMES if name not in families.WITH_EXPERTS]


@pytest.mark.timeout(900)
def test_the_dense_families_are_within_the_fp16_bound():
    """DMLCHAT_TEST_SLOW=1 runs every one."""
    names = _DENSE if os.environ.get("DMLCHAT_TEST_SLOW") else _SOME

    assert wrong_on_gpu([*(f"{name}/safetensors/int8" for name in names), f"{QUANTISED}/gguf/int8"]) == {}


def test_the_older_runtime_on_windows_runs_the_delta_rule_and_experts_on_the_cpu():
    seen = on_device("cpu", ["qwen3.5/gguf/fp32", "gpt-oss/gguf/int4"])

    assert seen["qwen3.5/gguf/fp32"]["logit_error"] < 0.001 and seen["gpt-oss/gguf/int4"]["logit_error"] < 0.3
