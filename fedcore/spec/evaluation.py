"""The Experiment's `evaluation` section: how the model is tested, and how its decisions are set on validation data."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedcore.core.values import IfSet
from fedcore.spec.sections import ConflictError, OwnCode, Section


class OperatingPoint(Section):
    sensitivity: float | None = Field(None, gt=0, le=1)
    """For two classes, or each label: the highest threshold that finds this share of the validation positives."""
    specificity: float | None = Field(None, gt=0, le=1)
    """Or the lowest that clears this share of the negative ones."""

    @model_validator(mode="after")
    def _has_one_target(self) -> Self:
        if self.sensitivity is None and self.specificity is None:
            raise ValueError("needs a target, such as {sensitivity: 0.9} or {specificity: 0.9}.")
        if self.sensitivity and self.specificity:
            raise ConflictError("specificity", "cannot be set with sensitivity, as one decides the other. Remove one.")
        return self


class PredictionSets(Section):
    coverage: float = Field(0.9, gt=0, lt=1)
    """How often a new patient's conformal prediction set is to hold the true class, or their interval the value."""


class EvaluationSpec(Section):
    held_out_sites: list[str] | None = None
    """Sites that neither train nor validate. All their examples form an external test set."""
    baselines: list[Literal["centralised", "alone"]] | None = None
    """Also train on the pooled images (`fedcore run` only), or at each site alone, with the same recipe."""
    positive: Annotated[str | None, IfSet] = None
    """Of two classes, the positive one, for which sensitivity is given. By default it is
    [chosen by the names](../explanation/evaluation.md#two-classes), or else the second."""
    groups: Annotated[list[str] | None, IfSet] = None
    """The columns to give figures by, such as `[sex, age]`. By default, all that the sites' dataset files list."""
    metrics: Annotated[list[OwnCode] | None, IfSet] = Field(None, max_length=20)
    """[Your own metrics](../how-to/bring-your-own-code.md#metrics) on the test examples."""
    operating_point: Annotated[OperatingPoint | None, IfSet] = None
    recalibrate: Annotated[bool | None, IfSet] = None
    """Scale the model's probabilities by a temperature that is fitted on validation data."""
    prediction_sets: Annotated[PredictionSets | None, IfSet] = None
    folds: Annotated[int | None, IfSet] = Field(None, ge=2, le=20)
    """Also [cross-validate](../explanation/evaluation.md#cross-validation) the recipe in so many folds, by patient.
    Each fold trains anew."""
    leave_one_site_out: Annotated[bool | None, IfSet] = None
    """Also train without each site in turn, and test on all of that site's examples. It also measures how much each
    site's data adds."""
    drift_reference: bool | None = None
    """Whether to store reference statistics of the data, with which `fedcore drift` and `predict` [detect unfamiliar
    inputs](../explanation/drift.md). By default they are stored, unless the run has differential privacy."""

    @property
    def retrainings(self) -> list[str]:
        """The fields that train more models than the run's own, under the names that users write."""
        asked = {"baselines": self.baselines, "folds": self.folds, "leaveOneSiteOut": self.leave_one_site_out}
        return [name for name, value in asked.items() if value]

    @property
    def fitted(self) -> list[str]:
        """The fields that are set on validation data, under the names that users write."""
        asked = {"operatingPoint": self.operating_point, "recalibrate": self.recalibrate}
        return [name for name, value in (asked | {"predictionSets": self.prediction_sets}).items() if value]

    @field_validator("positive", mode="before")
    @classmethod
    def _as_a_name(cls, given: Any) -> Any:
        """YAML reads `positive: 1` as a number."""
        return str(given) if type(given) is int else given
