"""The sites agree on what a model is given: images or volumes, their channels, and a volume's spacing and window."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.core.errors import InputError, listing
from fedcore.core.values import Value
from fedcore.data.manifest import Example
from fedcore.data.patients import count_patients
from fedcore.data.raster import kind_in_words
from fedcore.data.resampling import Resample
from fedcore.spec.model import USUAL_SIZE, ModelSpec

MAX_SIDE, STEP = 96, 8  # in voxels: a default window's sides are multiples of STEP, up to MAX_SIDE
MARGIN = 1.1  # a default window covers this many times the usual extent, so that most volumes fit
Millimetres = Annotated[tuple[Annotated[float, Field(gt=0, le=1e6)], ...], Field(max_length=3)]


class Rasters(Value):
    """What a site says of its volumes, or of its images with other channels than colours."""

    axes: int = Field(ge=2, le=3)
    channels: int = Field(ge=1, le=4096)
    spacing: Millimetres = ()  # this and the extent are medians, given only if enough patients have volumes
    extent: Millimetres = ()


def describe_rasters(examples: Sequence[Example], least: int) -> Rasters | None:
    """The axes and channels of a site's rasters and, for volumes, their rounded median spacing and extent.

    The medians are stored with the model, so they leave out the training examples, which differential privacy protects.
    """
    if not (first := next((example.geometry for example in examples if example.geometry), None)):
        return None
    found = Rasters(axes=len(first.shape), channels=first.channels)
    held_out = [example for example in examples if example.split != "train"]
    if found.axes == 2 or count_patients(held_out) < least:
        return found
    shapes, spacings = (np.array([e.geometry[field] for e in held_out if e.geometry]) for field in (0, 1))
    usual = {"spacing": spacings, "extent": shapes * spacings}
    return found.model_copy(update={name: _rounded(np.median(values, axis=0)) for name, values in usual.items()})


def reads(rasters: Rasters | None) -> str:
    """The kind of input in words, such as "volumes"."""
    return kind_in_words(rasters.axes, rasters.channels) if rasters else "images"


def agree_on_resampling(held: Mapping[str, Rasters | None], model: ModelSpec, segments: bool) -> Resample | None:
    """The preprocessing of a new model, without its intensity scale. None for a classifier of square pictures."""
    first = next(iter(held))
    if others := [site for site, own in held.items() if reads(own) != reads(held[first])]:
        raise InputError(
            f"{first} has {reads(held[first])}, and {listing(others)} {reads(held[others[0]])}. "
            "One model cannot read both."
        )
    given, rasters = model.preprocessing, [own for own in held.values() if own]
    axes, channels = (rasters[0].axes, rasters[0].channels) if rasters else (2, None)
    if model.input_shape and len(model.input_shape) != axes:
        raise InputError(f"spec.model.inputShape must have {axes} numbers, as the sites have {reads(held[first])}.")
    if given.spacing and axes != 3:
        raise InputError("spec.model.preprocessing.spacing is only for volumes. Remove it.")
    if given.resize and not (axes == 2 and (segments or not (rasters or model.input_shape))):
        raise InputError("spec.model.preprocessing.resize is only for square pictures or masks. Remove it.")
    if axes == 3:
        shape, spacing = _window_and_spacing(rasters, model, segments)
        return Resample(shape=shape, channels=channels, spacing=spacing)
    if not (segments or rasters or model.input_shape):
        return None
    shape = tuple(model.input_shape or [model.image_size or USUAL_SIZE] * 2)
    return Resample(shape=shape, channels=channels, is_grey=given.channels == 1, resize=tuple(given.resize or ()))


def _window_and_spacing(
    sites: list[Rasters], model: ModelSpec, segments: bool
) -> tuple[tuple[int, ...], tuple[float, ...]]:
    """The input's shape in voxels, and the spacing in millimetres, for a model of volumes.

    A segmenter keeps the sites' resolution and slides its window. A classifier sees a whole volume at once.
    """
    shape, given = model.input_shape, model.preprocessing.spacing
    if shape and given:
        return tuple(shape), tuple(given)
    if not (measured := [site for site in sites if len(site.spacing) == len(site.extent) == 3]):
        raise InputError(
            "No site has enough validation and test patients to give the size of its volumes. Add examples, or set "
            "both spec.model.inputShape and spec.model.preprocessing.spacing."
        )
    extent, longest = MARGIN * np.max([s.extent for s in measured], axis=0), min(model.image_size or MAX_SIDE, MAX_SIDE)
    spacing = np.array(given or np.median([site.spacing for site in measured], axis=0))
    if not (given or segments):
        spacing = np.maximum(spacing, extent / np.array(shape or longest))
    sides = shape or [min(longest, STEP * math.ceil(side / STEP)) for side in extent / spacing]
    return tuple(sides), tuple(spacing.round(4).tolist())


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.2g}") for value in values)
