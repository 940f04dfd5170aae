"""What the image decoders share: their result, their limits, their errors, and the choice of one frame among many."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np

from fedcore.data.intensity import DeepImage, IntensityScale
from fedcore.data.raster import Raster

MAX_PIXELS = 100_000_000
TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} million pixels; scale it down"
Frames = Literal["first", "middle"]


class UnreadableImageError(ValueError):
    """An image that cannot be used. The message is a reason that reads well after a file's name."""


class SeveralFramesError(UnreadableImageError):
    """A volume or a film, of which no frame has been chosen."""

    found = "it is a volume or a film, with frames that differ"

    def __str__(self) -> str:
        return f'{self.found}; to use one of them, write "frames: middle" or "frames: first" in a dataset file'


class Decoded(NamedTuple):
    """A decoded image, with the patient and the series that a DICOM file names."""

    image: np.ndarray | DeepImage | Raster  # an array is (height, width, 3) bytes
    patient: str | None = None
    series: str | None = None

    def as_rgb(self, scale: IntensityScale | None = None) -> np.ndarray:
        return self.image if isinstance(self.image, np.ndarray) else self.image.as_rgb(scale)

    def content(self, scale: IntensityScale | None = None) -> np.ndarray | Raster:
        """What a model's preprocessing takes."""
        return self.image if isinstance(self.image, Raster) else self.as_rgb(scale)

    @property
    def is_deep(self) -> bool:
        """Whether it needs the dataset's intensity scale."""
        return self.image.has_absolute_values if isinstance(self.image, Raster) else isinstance(self.image, DeepImage)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(TOO_LARGE)


def frame_index(count: int, frames: Frames | None, each: Iterable[np.ndarray]) -> int:
    """Which of `count` frames to read. With no choice, `each` is decoded until a frame differs from the first."""
    if frames is None and count > 1:
        first = next(others := iter(each))
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            raise SeveralFramesError
    return count // 2 if frames == "middle" else 0


def damaged(detail: object) -> UnreadableImageError:
    return UnreadableImageError(f"the image is damaged ({' '.join(str(detail).split())[:200]})")


@contextmanager
def failing_with_a_reason() -> Iterator[None]:
    """Turns a library's failure into UnreadableImageError, and silences its warnings about odd metadata."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnreadableImageError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        raise damaged(error) from None
