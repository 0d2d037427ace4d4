"""Images, from the file to the answer. tests/models/test_families.py compares the towers with transformers."""

import base64
import io
import json
import zipfile

import numpy as np
import pytest
from PIL import Image as pillow

from engine.base.errors import UserError
from engine.case import Image, Message
from engine.prompt.attachments import read_attachment, user_message
from engine.prompt.image_files import decode
from tests.reference import families
from tests.support import case, dmlchat_json, on


def saved(picture, kind, **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("smolvlm", "safetensors"),
        ("gemma3-vision", "gguf"),
        ("gemma4-vision", "safetensors"),
        ("qwen3.5-vision", "safetensors"),
    ],
)
async def test_the_reply_depends_on_the_image_and_a_next_turn_does_not_read_it_again(service, family_files, name, kind):
    model = await service.add(families.source(family_files, name, kind), "cpu", lambda _: None, precision="fp32")
    noise, plain = families.picture(), saved(pillow.new("RGB", (45, 30), "red"), "PNG")

    async def ask(data, *later):
        messages = [Message("user", "What is it?", images=(Image("a.png", data),)), *later]
        outcome = await service.ask(on("auto", case(model.name, messages, temperature=0, logprobs=0, max_tokens=2)))
        assert outcome.status == "ok", outcome.error
        return outcome

    other, first = await ask(plain), await ask(noise)
    second = await ask(noise, Message("assistant", "A"), Message("user", "And?"))

    assert other.logprobs[0].logprob != pytest.approx(first.logprobs[0].logprob, abs=1e-4)
    assert second.reused_tokens >= first.prompt_tokens - 32 and second.reused_tokens > first.reused_tokens


async def test_ask_takes_a_photo_and_the_report_leaves_it_out(service, family_files, tmp_path):
    (photo := tmp_path / "holiday.jpg").write_bytes(saved(pillow.open(io.BytesIO(families.picture())), "JPEG"))
    await service.add(family_files / "smolvlm", "cpu", lambda _: None)
    asking = "ask", "What?", "--device", "cpu", "--max-tokens", "2", "--file", photo

    seen = dmlchat_json(*asking, "--model", "smolvlm")
    dmlchat_json("report", "--out", tmp_path / "report.zip")

    assert seen["status"] == "ok"
    with zipfile.ZipFile(tmp_path / "report.zip") as report:
        content = b"".join(map(report.read, report.namelist()))
        assert json.loads(report.read("report.json"))["case"]["prompt_tokens"] == seen["prompt_tokens"]
    assert b"holiday" not in content and base64.b64encode(photo.read_bytes())[300:360] not in content


async def test_a_model_that_cannot_see_says_so(service, tiny):
    with pytest.raises(UserError, match=r"cannot see images.*a\.png"):
        await service.ask(case(tiny, [Message("user", "What?", images=(Image("a.png", families.picture()),))]))


def test_an_image_as_people_save_it_looks_like_the_clean_one():
    clean = pillow.fromarray(np.tile(np.uint8([255, 255, 128, 0]).repeat(16), (32, 1))).convert("RGB")
    turned = pillow.Exif()
    turned[0x0112] = 6  # to be shown turned to the right
    see_through = clean.convert("RGBA")
    see_through.paste((0, 0, 0, 0), (0, 0, 32, 32))
    variants = {
        "turned": saved(clean.rotate(90, expand=True), "JPEG", exif=turned),
        "for print": saved(clean.convert("CMYK"), "JPEG"),
        "transparent": saved(see_through, "PNG"),
        "16 bits": saved(pillow.fromarray(np.uint16(clean.convert("L")) * 257), "PNG"),
        "palette": saved(clean, "GIF"),
        "webp": saved(clean, "WEBP", lossless=True),
    }

    for name, data in variants.items():
        assert abs(np.int16(decode(Image(name, data))) - np.int16(clean)).mean() < 2, name


def test_a_large_photo_is_scaled_down_and_a_damaged_or_huge_one_is_refused(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(data := saved(pillow.new("1", (5120, 1024)), "PNG"))
    assert decode(user_message("", [read_attachment(path)]).images[0]).size == (2560, 512)

    for content, cause in (data[:-200], "damaged"), (saved(pillow.new("1", (12_000, 12_000)), "PNG"), "the limit"):
        path.write_bytes(content)
        with pytest.raises(UserError, match=f"photo.png .*{cause}"):
            read_attachment(path)
