"""What each value of `concepts.quality` means. docs/reference/performance.md has the speed and recall of each."""

from dataclasses import dataclass

STABILITY = 0.8  # the share of a mask that must survive moving its threshold by one logit each way
BOX_OVERLAP = 0.7  # of two masks whose boxes overlap more than this, the less confident one goes
AT_ONCE = {"cpu": 1, "cuda": 8}  # images that are encoded


@dataclass(frozen=True)
class Quality:
    input_size: int
    points_per_side: int
    predicted_iou: float
    approximate: bool  # lower precision, and no prompts inside small masks that are already found
    prompts: int | None = None  # how many of the grid's points are chosen for each image. By default, all.


QUALITIES = {
    "exact": Quality(input_size=1024, points_per_side=32, predicted_iou=0.88, approximate=False),
    "fine": Quality(input_size=1024, points_per_side=32, predicted_iou=0.86, approximate=True, prompts=208),
    "fast": Quality(input_size=672, points_per_side=32, predicted_iou=0.83, approximate=True, prompts=128),
}
