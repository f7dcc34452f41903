"""The command-line options for image inputs."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import TensorSpec
from mnnjax.runtime.images import Resize, prepare_image, select_white

_option = partial(Option, rich_help_panel="Images")


@dataclass
class Preprocessing:
    resize: Annotated[Resize, _option(help="How to fit the input's size.")] = Resize.STRETCH
    bgr: Annotated[bool, _option("--bgr/--rgb", help="The order of the channels.")] = False
    mean: Annotated[str, _option(metavar="M[,M,M]", help="Subtracted from each channel.")] = "0"
    std: Annotated[str, _option(metavar="S[,S,S]", help="Then each channel is divided by this.")] = "1"
    white: Annotated[
        float | None,
        _option(help="A white pixel's value before that. Default: 1, or 255 if a mean or std is above 1."),
    ] = None
    background: Annotated[
        str | None, _option(metavar="COLOR", help="The color behind transparent pixels. Default: white.")
    ] = None

    def read_image(self, path: Path, spec: TensorSpec) -> np.ndarray:
        options: dict[str, Any] = vars(self) | {
            "mean": _parse_numbers(self.mean),
            "std": _parse_numbers(self.std),
        }
        return prepare_image(path, spec, **options)

    def describe(self) -> str:
        """Return the arithmetic as a note for a report, since a model can't detect wrong preprocessing."""
        order = "BGR" if self.bgr else "RGB"
        white = select_white(_parse_numbers(self.mean), _parse_numbers(self.std), self.white)
        return f"Images are {order} from 0 to {white:g}, minus {self.mean}, divided by {self.std}."


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--mean and --std take numbers and commas, got {text!r}") from None
