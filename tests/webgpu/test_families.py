"""Each family on WebGPU, against transformers and with no node on the CPU."""

import os

import pytest

from tests.reference import families
from tests.support.families import QUANTISED, wrong_on_gpu

# Software Vulkan computes attention over more than 31 tokens wrongly, which these towers' sharp scores bring out.
_NEED_A_REAL_GPU = ["gemma4-vision", "gemma4-large-vision"]
_NAMES = [n for n in families.NAMES if n not in _NEED_A_REAL_GPU or os.environ.get("DMLCHAT_TEST_VULKAN") == "system"]


@pytest.mark.timeout(400)
def test_every_family_is_within_the_fp16_bound():
    runs = [f"{name}/safetensors/int8" for name in _NAMES]

    assert wrong_on_gpu([*runs, "gemma3/gguf/fp32", "qwen3.5/gguf/int4", f"{QUANTISED}/gguf/int8"]) == {}
