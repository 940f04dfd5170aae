"""The Python interface. What this module names is kept in later releases; the other modules may change."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from fedcore.data.images import from_array
from fedcore.errors import FedcoreError, InputError
from fedcore.models.classifier import Card
from fedcore.models.inputs import Input, read_inputs
from fedcore.provenance.traces import SiteScore, Trace
from fedcore.report.tracing import tracer_of

__all__ = ["FedcoreError", "InputError", "SiteScore", "Trace", "trace"]

_Given = str | os.PathLike[str] | np.ndarray | Image.Image


def trace(
    run: str | os.PathLike[str], inputs: _Given | Iterable[_Given], *, round: int | None = None, layers: bool = False
) -> list[Trace]:
    """The sites behind a finished run's predictions, as `fedcore trace` gives them.

    An input is whatever the command takes, a PIL image, or a uint8 array of (height, width) or (height, width, 3).
    Raises InputError if one cannot be used.
    """
    card, tracer = tracer_of(Path(run), round, layers)
    several = [inputs] if isinstance(inputs, str | os.PathLike | np.ndarray | Image.Image) else inputs
    return list(tracer(found for index, one in enumerate(several) for found in _read(card, one, f"inputs[{index}]")))


def _read(card: Card, given: _Given, name: str) -> Iterable[Input]:
    def refuse(name: str, reason: str) -> None:
        raise InputError(f"Cannot use {name}: {reason}.")

    if isinstance(given, str | os.PathLike):
        return read_inputs(card, [os.fspath(given)], refuse)
    pixels = np.asarray(given.convert("RGB") if isinstance(given, Image.Image) else given)
    if card.reads_texts:
        refuse(name, "the run's model reads texts")
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim < 2 or pixels.shape[2:] not in [(), (1,), (3,), (4,)]:
        refuse(name, f"it is {pixels.dtype} {pixels.shape}. Give a list of uint8 arrays, each (height, width, 3)")
    return [Input(name, "", from_array(pixels))]
