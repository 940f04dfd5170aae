"""What each value of `concepts.quality` means. docs/performance.md has the speed and recall of each."""

from dataclasses import dataclass

STABILITY = 0.8  # the share of a mask that must survive moving its threshold by one logit each way
BOX_OVERLAP = 0.7  # of two masks whose boxes overlap more than this, the less confident one goes


@dataclass(frozen=True)
class Quality:
    input_size: int
    points_per_side: int
    predicted_iou: float
    approximate: bool  # lower precision, and no prompts inside small masks that are already found


QUALITIES = {
    "exact": Quality(input_size=1024, points_per_side=32, predicted_iou=0.88, approximate=False),
    "fine": Quality(input_size=1024, points_per_side=16, predicted_iou=0.88, approximate=True),
    "fast": Quality(input_size=576, points_per_side=20, predicted_iou=0.8, approximate=True),
}
