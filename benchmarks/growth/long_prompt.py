"""Refuse a message of 195,000 characters, or of 1.95 million, that is too long for a context of 4,096 tokens."""

from benchmarks.growth import Figures
from benchmarks.growth._commands import run_command
from engine.base import paths
from engine.models.convert import convert
from engine.models.tiny import write_tiny_checkpoint


def measure(scale: int) -> Figures:
    home = paths.home()
    write_tiny_checkpoint(home / "checkpoint", max_position_embeddings=4096)
    convert(home / "checkpoint", home / "model", "cpu", "fp32")
    (message := home / "message.txt").write_text("word " * (39_000 * scale))  # as a file, it would be searched
    with message.open("rb") as text:
        seconds, peak_mb = run_command("ask", "-", "--model", home / "model", "--device", "cpu", status=1, stdin=text)
    return {"refusal, s": seconds, "refusal, MB": peak_mb}
