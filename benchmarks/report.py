"""Measure how much longer the `report` command takes than the `ask` command whose run it repeats.

python -m benchmarks.report MODEL [DEVICE]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import STORY

MAIN = Path(__file__).parents[1] / "main.py"


def seconds(*arguments: str) -> float:
    """Run a dmlchat command in a new process, and return how long it took."""
    started_s = time.perf_counter()
    subprocess.run([sys.executable, MAIN, *arguments], input=b"", capture_output=True, check=True)
    return time.perf_counter() - started_s


def main(model: str, device: str = "cpu") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(3):
            ask_s = seconds("ask", STORY, "--model", model, "--device", device, "--max-tokens", "32")
            report_s = seconds("report", "--out", f"{scratch}/report.zip")
            print(f"ask {ask_s:.1f} s, report {report_s:.1f} s: {report_s - ask_s:+.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
