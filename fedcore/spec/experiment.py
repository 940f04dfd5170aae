"""The Experiment's schema: the one source for validation and for docs/reference/experiment.md."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, WithJsonSchema, field_validator, model_validator
from pydantic.alias_generators import to_camel

from fedcore.core.errors import InputError
from fedcore.core.own_code import Role, reference_in
from fedcore.core.values import IfSet
from fedcore.spec.combinations import misfits
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.conflicts import privacy_conflicts
from fedcore.spec.dataset import ProblemName
from fedcore.spec.drift import DriftSpec
from fedcore.spec.evaluation import EvaluationSpec
from fedcore.spec.label_errors import LabelErrorSpec
from fedcore.spec.model import ModelSpec, is_transformer
from fedcore.spec.privacy import PrivacySpec
from fedcore.spec.sections import ConflictError, Count, DatasetName, Duration, Matching, Name, Section, seconds_in
from fedcore.spec.shortcuts import ShortcutSpec
from fedcore.spec.train import OWN_CODE, TrainSpec

MAX_PROBED = 10_000
# Default learning rates for fine-tuning. At the rate for training from scratch, a model forgets its pretraining.
FINE_TUNING_RATE, UNWARMED_RATE, TRANSFORMER_RATE, ADAPTER_RATE, WARMUP_STEPS = 3e-4, 1e-4, 5e-5, 3e-3, 20


class ParticipationSpec(Section):
    sites: Count = 1
    """How many sites to wait for before starting. Others may join later. `fedcore run` sets it."""
    fraction: float = Field(1.0, gt=0, le=1)
    """The share of sites that is sampled for each training round."""
    quorum: Count | None = None
    """The replies that a round needs in order to close at its deadline. By default, all that were asked for."""
    deadline: Duration = "30m"
    """How long a round waits for every site. After that it closes as soon as it has a quorum."""
    validators: Count = 100
    """The most sites that validate and monitor a round. They are drawn once, from the seed."""
    exclude: list[str] | None = None
    """Sites that are asked nothing, even if they have the dataset."""

    @property
    def deadline_seconds(self) -> float:
        return seconds_in(self.deadline)

    def sample_size(self, sites: int) -> int:
        return max(1, round(self.fraction * sites))


class MonitorSpec(Section):
    probe_images: int = Field(16, ge=1, le=MAX_PROBED)
    """How many of its validation images each site explains in every round."""
    deletion_steps: int = Field(8, ge=2, le=1024)
    """The number of steps in the deletion test of faithfulness. The monitor's time grows in proportion."""
    method: Annotated[str | None, IfSet] = None
    """The attribution method: `grad-cam` by default, `integrated-gradients`, `occlusion`, or an installed package's."""
    layer: str | None = None
    """Where Grad-CAM looks. By default the last feature map, or in a ViT the last block's first norm."""
    checkpoint_weight: float = Field(0.0, ge=0)
    """The best round is the one with the highest `train.selectBy` + this × faithfulness."""
    site_weight: float = Field(0.0, ge=0, le=1000)
    """With `participation.fraction` below 1: a site is sampled in proportion to exp(this × its faithfulness)."""


class ProvenanceSpec(Section):
    keep_rounds: int = Field(1, ge=0, le=1_000_000)
    """For `fedcore trace --round`: how many of the last rounds keep each site's own update. Above 0, the best round
    does too."""
    max_gigabytes: float = Field(8.0, gt=0)
    """The run does not start if provenance could keep more than this."""
    sample_size: int = Field(8, ge=1, le=10_000)
    """The most examples that a site takes for one concept, or for one kind of mistake. The time grows with it."""
    least_effect: float = Field(0.0, ge=0)
    """To save time, a concept with a smaller effect than this, either way, is traced only if it could be a shortcut."""


class EarlierRun(Section):
    run: Annotated[str, Matching("[0-9a-f]{1,64}", "It is a run's id.")] | None = None
    """The id of the run that this one [goes on from](../how-to/extend-and-compare-runs.md). `--from` sets it."""
    trained: int = Field(0, ge=0, le=1_000_000)
    """How many of `train.rounds` that run has trained. `--from` sets it too."""


class Spec(Section):
    dataset: DatasetName
    """A name that each site maps to its own files."""
    task: Annotated[ProblemName | None, IfSet] = None
    """[What the model predicts](../explanation/problems.md): `multiclass`, `multilabel`, `ordinal`, `regression` or
    `segmentation`. By default, what the data's labels are."""
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    """The classes to use. By default, every class that any site has. For `ordinal`, list them from the lowest up."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the initial weights, the order of images, the sampling of sites and the k-means starts."""
    model: ModelSpec = ModelSpec()
    participation: ParticipationSpec = ParticipationSpec()
    train: TrainSpec | None = None
    evaluation: EvaluationSpec = EvaluationSpec()
    monitor: MonitorSpec | None = None
    shortcuts: Annotated[ShortcutSpec | None, IfSet] = None
    label_errors: Annotated[LabelErrorSpec | None, IfSet] = None
    concepts: ConceptSpec | None = None
    provenance: ProvenanceSpec | None = None
    analyses: dict[str, Annotated[dict[str, Any], WithJsonSchema({"description": "Its settings."})]] | None = None
    """Installed [plug-ins](../how-to/add-an-analysis.md) by name, each with its settings, as in
    `{brightness: {bands: 4}}`."""
    drift: Annotated[DriftSpec | None, IfSet] = None
    privacy: PrivacySpec = PrivacySpec()
    goes_on_from: Annotated[EarlierRun | None, IfSet] = None

    @property
    def earlier_rounds(self) -> int:
        return self.goes_on_from.trained if self.goes_on_from else 0

    @property
    def makes_drift_reference(self) -> bool:
        asked = self.evaluation.drift_reference
        return not (self.drift or self.privacy.noise_multiplier) if asked is None else asked

    @property
    def own_parts(self) -> list[tuple[str, Role]]:
        """The user's trainer, transform, loss and metrics, in files or in packages."""
        parts = [(name, OWN_CODE[field]) for field, name in self.train.own_code.items()] if self.train else []
        return parts + [(name, "metric") for name in self.evaluation.metrics or ()]

    @property
    def own_code(self) -> list[str]:
        """Each FILE.py:NAME that the run would use."""
        names = [self.model.name, *(name for name, _ in self.own_parts)]
        return list(filter(reference_in, names))

    @property
    def seeks_regions(self) -> bool:
        return bool(self.shortcuts and self.shortcuts.regions)

    @property
    def uses_patch_model(self) -> bool:
        return self.seeks_regions or bool(self.label_errors)

    @property
    def sums_embeddings(self) -> bool:
        """Whether the sites send sums of embeddings, which can give away examples as updates can."""
        return bool(self.concepts) or self.uses_patch_model

    @field_validator("train")
    @classmethod
    def _with_defaults_for_fine_tuning(cls, train: TrainSpec | None, info: ValidationInfo) -> TrainSpec | None:
        """Sets a pretrained model's learning rate, warm-up and frozen BatchNorm, unless the rate is given.

        A frozen BatchNorm does not damp large steps, so it comes only with a lower rate.
        """
        model = info.data.get("model")
        if not (train and model and (model.pretrained or model.weights)) or "learning_rate" in train.model_fields_set:
            return train
        if train.freeze_backbone or train.optimizer != "adamw":  # SGD would hardly move at these rates
            return train
        warmup = WARMUP_STEPS if train.warmup_steps is None and not train.has_own_trainer else train.warmup_steps
        if train.lora:
            return train.model_copy(update={"learning_rate": ADAPTER_RATE, "warmup_steps": warmup}) if warmup else train
        if is_transformer(model.name):
            return train.model_copy(update={"learning_rate": TRANSFORMER_RATE})
        is_chosen = "freeze_batch_norm" in train.model_fields_set or train.personalize == "batchnorm"
        if is_chosen and not train.freeze_batch_norm:
            return train
        rate = FINE_TUNING_RATE if warmup else UNWARMED_RATE
        return train.model_copy(update={"learning_rate": rate, "warmup_steps": warmup, "freeze_batch_norm": True})

    @model_validator(mode="after")
    def _check_model(self) -> Self:
        model = self.model
        if self.train is None and not (model.pretrained or model.weights):
            raise ConflictError("model", 'is neither pretrained nor trained. Add "train: {}" to the spec.')
        if self.train and model.outputs and not model.weights:
            raise ConflictError("model.outputs", "is for a model used as it is. Remove it, or remove spec.train.")
        if self.train and not (self.train.trains_backbone or model.pretrained or model.weights or model.is_plugin):
            field = "train.lora" if self.train.lora else "train.freezeBackbone"
            raise ConflictError(field, "would freeze random weights. Start from a pretrained model.")
        if self.classes and len(set(self.classes)) < len(self.classes):
            raise ConflictError("classes", "names a class twice. Remove the repeat.")
        return self

    @model_validator(mode="after")
    def _check_settings_that_need_training(self) -> Self:
        needs = 'applies only to training. Add "train: {}" to the spec, or remove it.'
        if self.train is None and (retrainings := self.evaluation.retrainings):
            raise ConflictError(f"evaluation.{retrainings[0]}", needs)
        if self.train and self.train.personalize != "none" and (fitted := self.evaluation.fitted):
            why = "is fitted to one model, and train.personalize gives each site its own. Remove one of the two."
            raise ConflictError(f"evaluation.{fitted[0]}", why)
        if self.train is None and self.monitor and self.monitor.checkpoint_weight:
            raise ConflictError("monitor.checkpointWeight", needs)
        if self.concepts and (every := self.concepts.follow_every):
            if self.train is None:
                raise ConflictError("concepts.followEvery", needs)
            if every > self.train.rounds:
                raise ConflictError("concepts.followEvery", f"is more than the {self.train.rounds} rounds. Lower it.")
        if self.train is None and self.provenance:
            why = "needs the sites' updates, and a model that was trained elsewhere has none to trace."
            raise ConflictError("provenance", f'{why} Add "train: {{}}" to the spec, or remove it.')
        samples = self.train and "asynchrony" not in self.train.built_in_needs and self.participation.fraction < 1
        if self.monitor and self.monitor.site_weight and not samples:
            why = "applies only where rounds sample their sites. Set participation.fraction below 1, without fedbuff."
            raise ConflictError("monitor.siteWeight", why)
        return self

    @model_validator(mode="after")
    def _check_drift(self) -> Self:
        if self.drift is None:
            return self
        if not self.model.weights:
            raise ConflictError("drift", "needs a finished run's model. Set model.weights to RUN/model.safetensors.")
        others = {"train", "monitor", "shortcuts", "label_errors", "concepts", "analyses"}
        for name in sorted(name for name in others if getattr(self, name)):
            raise ConflictError(to_camel(name), "cannot be in a schedule of checks for drift. Give it its own run.")
        if self.privacy.secure_aggregation:
            raise ConflictError("privacy.secureAggregation", "would hide which site's data has drifted. Remove it.")
        return self

    @model_validator(mode="after")
    def _check_what_combines(self) -> Self:
        """Refuses settings that do not apply to the stated task or inputs. The rest is checked after the census."""
        for field, why in misfits(self, self.task, "other inputs" if self.model.input_shape else None):
            raise ConflictError(field, why)
        return self

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        for conflict in privacy_conflicts(self):
            raise conflict
        return self


class Metadata(Section):
    name: Name
    """The experiment's name, as Kubernetes allows it."""
    namespace: str | None = None
    """Kept as given."""
    labels: dict[str, str] | None = None
    """Kept as given."""
    annotations: dict[str, str] | None = None
    """Kept as given."""


class Experiment(Section):
    api_version: Literal["fedcore.dev/v1alpha1"] = "fedcore.dev/v1alpha1"
    """The version of this format."""
    kind: Literal["Experiment"] = "Experiment"
    """What the file describes."""
    metadata: Metadata
    spec: Spec

    def for_sites(self, count: int) -> Self:
        """The Experiment for `count` sites of one owner. Secure aggregation is off unless the Experiment sets it."""
        spec, is_secure = self.spec, bool(self.spec.privacy.secure_aggregation)
        participation = spec.participation.model_copy(update={"sites": count})
        privacy = spec.privacy.model_copy(update={"secure_aggregation": is_secure})
        spec = spec.model_copy(update={"participation": participation, "privacy": privacy})
        return self.model_copy(update={"spec": spec})

    def as_written(self) -> dict[str, Any]:
        """The Experiment as a dict, with defaults filled in and under the field names that users write."""
        return self.model_dump(by_alias=True, exclude_none=True)

    def as_json(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)


def check_can_pool(spec: EvaluationSpec, pool: str | None) -> None:
    """Refuses the centralised baseline in a run that has no `pool` of all sites' data."""
    if "centralised" in (spec.baselines or []) and pool is None:
        raise InputError(
            'The baseline "centralised" needs every image in one place, which only "fedcore run" has. '
            "Remove it from spec.evaluation.baselines."
        )
