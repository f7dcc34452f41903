"""The report of `mnnjax demo`."""

from time import perf_counter

import numpy as np

from mnnjax.runtime import demo
from mnnjax.runtime.model import Model
from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Column, Figure, Table
from mnnjax.runtime.workbench.report import Report

_SHADES = np.array(["  ", "..", "++", "##", "@@"])
_SHOWN = slice(0, 6)


def pictures() -> str:
    """The first digits side by side, without their blank outer columns."""
    levels = np.rint(demo.samples()[0][_SHOWN, 0, :, 1:-1] * (len(_SHADES) - 1)).astype(int)
    return "\n".join(" ".join(map("".join, line)).rstrip() for line in _SHADES[levels].swapaxes(0, 1))


def demo_report(model: Model) -> Report:
    images, labels = demo.samples()
    start = perf_counter()
    model(images)
    ready = perf_counter()
    probabilities = model(images)
    seconds, guesses = perf_counter() - ready, probabilities.argmax(1)
    rows = [
        {"label": int(label), "guess": int(row.argmax()), "probability": float(row.max())}
        for label, row in zip(labels[_SHOWN], probabilities[_SHOWN], strict=True)
    ]
    columns = [
        Column("label", "Written"),
        Column("guess", "Read as"),
        Column("probability", "Probability", formats.percent),
    ]
    figures = [
        Figure("right", "Right", int((guesses == labels).sum()), lambda count: f"{count} of {len(labels)}"),
        Figure("first_call_seconds", "First call", ready - start, formats.duration),
        Figure("call_seconds", "Next call", seconds, formats.duration),
    ]
    notes = [
        "The digits are from the UCI optical digits data (E. Alpaydin, C. Kaynak), unseen in training.",
        f"Look inside the model with: mnnjax inspect {demo.MODEL_PATH}",
    ]
    return Report("Handwritten digits", figures, [Table("digits", "The first six", columns, rows)], notes)
