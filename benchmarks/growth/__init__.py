"""Work that must not grow faster than its input, each measured at the usual size and at ten times that.

`python -m benchmarks.growth [NAME...]` runs the modules of this folder. Each has a function `measure(scale)`, which
does its work on an input of `scale` times the usual size and returns its figures by name. They need no download.
"""

Figures = dict[str, float]  # each name ends with its unit, as in "search, s" or "peak memory, MB"
