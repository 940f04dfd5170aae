"""A model's decision rule: its positive class, temperature, operating point and conformal threshold.

The rule is fitted on validation data and stored in the model's card, so it applies wherever the model predicts.
"""

import math
import re
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from fedcore.core.values import IfSet, Value

NEGATIVE_NAME = re.compile(
    r"0|false|no|none|neg|negative|normal|benign|healthy|well|control|absent|other|(no|not)[\W_].+|non[\W_]?.+",
    re.IGNORECASE,
)
POSITIVE_NAME = re.compile(
    r"1|true|yes|pos|positive|abnormal|ill|sick|malignant|present|cancer|diseased?", re.IGNORECASE
)


class Decision(Value):
    """How logits become probabilities, a class and a prediction set. The default is softmax and argmax."""

    positive: int | None = Field(None, ge=0, le=1)  # with two classes, the index of the positive one
    temperature: float = Field(1.0, gt=0, allow_inf_nan=False)  # divides the logits
    threshold: float | None = None  # the lowest probability at which the positive class is predicted
    set_threshold: float | None = None  # the lowest probability at which a class is in the prediction set
    coverage: float | None = None  # the coverage that the prediction sets were fitted for
    thresholds: Annotated[list[float] | None, IfSet] = None  # for several labels: each label's threshold

    def softmax(self, logits: np.ndarray) -> np.ndarray:
        scaled = logits / self.temperature
        weights = np.exp(scaled - scaled.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def calls(self, probabilities: np.ndarray) -> np.ndarray:
        """For several labels: whether each label is predicted for each example."""
        return probabilities >= np.array(self.thresholds or 0.5)

    def half_width(self) -> float | None:
        """Half the width of a regression's prediction interval in standard units, or None if the rule has none."""
        return -math.log(self.set_threshold) if self.set_threshold else None

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        if self.threshold is None or self.positive is None:
            return probabilities.argmax(axis=1)
        return np.where(probabilities[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)

    def sets(self, probabilities: np.ndarray) -> np.ndarray | None:
        """Whether each class is in each example's conformal prediction set, or None if the rule has no sets."""
        return None if self.set_threshold is None else probabilities >= self.set_threshold


ARGMAX = Decision()


def default_positive(classes: Sequence[str]) -> int | None:
    """The positive one of two classes: by names such as "normal" and "malignant", or else the second."""
    if len(classes) != 2:
        return None
    first, second = (bool(POSITIVE_NAME.fullmatch(name)) - bool(NEGATIVE_NAME.fullmatch(name)) for name in classes)
    return 0 if first > second else 1
