"""Measure how far a tensor departs from its reference, to tell a wrong result from mere rounding."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import UsageError
from engine.graphs.graph import Tensors

FP16_MOST = float(np.finfo(np.float16).max)
_NEGLIGIBLE = 1e-3


def relative_error(seen: NDArray[Any], expected: NDArray[Any]) -> float:
    """Return the error of the worst row of `seen`, as a share of that row's size in `expected`.

    The worst row counts, and not the average, because an overflow often strikes one token only. A different shape, or a
    value that is not finite where it should be, gives infinity.
    """
    if seen.shape != expected.shape:
        return np.inf
    if not seen.size:
        return 0.0
    got, wanted = (np.atleast_2d(array).astype(np.float64) for array in (seen, expected))
    # Attention masks hold the lowest fp16 number, and adding two of them gives -inf in fp16 without harm.
    counted = np.isfinite(wanted) & ~((wanted <= -FP16_MOST) & (got <= -FP16_MOST) & (wanted % FP16_MOST < 64))
    got, wanted = np.where(counted, got, 0), np.where(counted, wanted, 0)
    if not np.isfinite(got).all():
        return np.inf
    sizes = np.linalg.norm(wanted, axis=-1)
    return float((np.linalg.norm(got - wanted, axis=-1) / np.maximum(sizes, max(np.median(sizes), _NEGLIGIBLE))).max())


def worst(seen: Tensors, expected: Tensors) -> tuple[str, float]:
    """Return the name and the relative error of the floating-point tensor that departs most from its reference."""
    floats = (name for name, array in seen.items() if array.dtype.kind == "f" and name in expected)
    with np.errstate(invalid="ignore"):
        errors = [(name, relative_error(seen[name], expected[name])) for name in floats]
    return max(errors, key=lambda pair: pair[1], default=("", 0.0))


def parse_tolerance(text: str) -> float:
    """Parse a relative error, written as a share such as 0.01 or as a percentage such as 1%."""
    with contextlib.suppress(ValueError):
        if 0 <= (share := float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)) < np.inf:
            return share
    raise UsageError(f"'{text}' is not a tolerance. Write it like 0.01, or 1%.")


def as_percentage(error: float) -> str:
    """Write a relative error with two digits, such as 0.00012% or 31%."""
    return f"{np.format_float_positional(100 * error, 2, fractional=False, trim='-')}%"


def example(seen: NDArray[Any], expected: NDArray[Any]) -> str:
    """Return words that give the value of `seen` that is furthest from its reference, and that reference."""
    if seen.shape != expected.shape:
        return f"has the shape {list(seen.shape)} where the CPU gives {list(expected.shape)}"
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(seen.astype(np.float64) - expected), nan=np.inf, posinf=np.inf)
    at = np.where(np.isfinite(expected), gaps, 0).argmax()
    value = f"{float(seen.flat[at]):.4g}".replace("inf", "infinity").replace("nan", "NaN")
    return f"holds {value} where the CPU gives {float(expected.flat[at]):.4g}"


def describe(seen: NDArray[Any], expected: NDArray[Any], inputs: Tensors) -> tuple[str, bool]:
    """Return words that say how a node's output is wrong, and whether an overflow of fp16 explains it."""
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    nans, infinities = int(np.isnan(seen).sum()), int(np.isinf(seen).sum())
    if seen.shape != expected.shape:
        return f"Its output {example(seen, expected)}.", False
    if nans or infinities:
        text = f"Its output holds {nans:,} NaN and {infinities:,} infinite values, of {seen.size:,}."
    else:
        with np.errstate(invalid="ignore"):
            text = f"Its output is off by {as_percentage(relative_error(seen, expected))} of its size."
    if seen.dtype != np.float16:
        return text, False
    if largest > FP16_MOST:
        return f"{text} The true values reach {largest:,.0f}, and fp16 overflows at {FP16_MOST:,.0f}.", True
    fed = max((float(np.abs(array).max(initial=0)) for array in inputs.values() if array.dtype.kind == "f"), default=0)
    if fed * fed > FP16_MOST:
        return f"{text} Its input reaches {fed:,.0f}, whose square overflows fp16.", True
    return text, False
