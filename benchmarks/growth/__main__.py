"""Print each growth benchmark's figures at both sizes, and their ratio. A ratio of 10 means linear growth."""

import importlib
import multiprocessing
import os
import pkgutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

from tabulate import tabulate

from benchmarks import growth


def measure(name: str, scale: int) -> growth.Figures:
    figures: growth.Figures = importlib.import_module(f"benchmarks.growth.{name}").measure(scale)
    return figures


def measure_apart(name: str, scale: int) -> growth.Figures:
    """Measure in a new process with an empty data folder, so that no run inherits another's memory or files."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["DMLCHAT_HOME"] = home
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure, name, scale).result()


def main() -> None:
    from benchmarks.growth.__main__ import measure_apart  # a new process can find it only under this name

    every = [module.name for module in pkgutil.iter_modules(growth.__path__) if not module.name.startswith("_")]
    rows = []
    for name in sys.argv[1:] or every:
        usual, tenfold = measure_apart(name, 1), measure_apart(name, 10)
        rows += [(name, key, usual[key], tenfold[key], tenfold[key] / (usual[key] or 1)) for key in usual]
    print(tabulate(rows, ("Benchmark", "Figure", "Usual size", "Ten times", "Ratio"), floatfmt=".3g"))


if __name__ == "__main__":
    main()
