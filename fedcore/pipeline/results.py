"""A run's results. The hub stores them, and a run folder is written from them."""

from typing import Literal

from pydantic import Field

from fedcore.analyses.attribution.analysis import Baseline
from fedcore.analyses.attribution.workflow import MonitorResult
from fedcore.analyses.base import Table
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.confounding.verdict import Confounding
from fedcore.analyses.drift.reference import Reference
from fedcore.analyses.evaluation.overlays import Overlays
from fedcore.analyses.evaluation.workflow import Evaluation
from fedcore.analyses.label_errors.result import LabelErrors
from fedcore.analyses.provenance.unlearning import UnlearningResult
from fedcore.analyses.provenance.workflow import Provenance
from fedcore.analyses.shortcuts.repair import Repair
from fedcore.analyses.shortcuts.workflow import Search
from fedcore.analyses.training.resampling import Resampling
from fedcore.analyses.training.workflow import Outcome
from fedcore.bus.journal import Participation
from fedcore.bus.messages import Verdict
from fedcore.core.values import Value
from fedcore.models.classifier import Classifier
from fedcore.spec.experiment import Experiment
from fedcore.spec.privacy import Spend


class Results(Value):
    format: Literal[1] = 1
    experiment: Experiment
    census: Census
    model: Classifier  # the best round's
    training: Outcome | None
    evaluation: Evaluation
    overlays: Overlays = Overlays()
    confounding: Confounding | None = None
    reference: Reference | None = None  # for the test for drift
    no_reference: str | None = None  # why there is none, if one was asked for
    contenders: list[Baseline] = Field(default_factory=list)  # the federated model and its baselines
    resampling: Resampling = Resampling()
    monitored: MonitorResult | None
    search: Search | None = None  # for shortcuts
    verdicts: dict[str, dict[str, Verdict]] = Field(default_factory=dict)  # released by the sites, by cue and site
    repair: Repair | None = None
    label_errors: LabelErrors | None = None
    findings: Findings | None = None
    provenance: Provenance | None = None
    undone: UnlearningResult | None = None
    steps: dict[str, Participation]
    spent: dict[str, list[Spend]] = Field(default_factory=dict)  # the privacy that each site has spent
    analyses: dict[str, Table] = Field(default_factory=dict)  # the plug-ins' tables
    start: str | None = None  # the digest of the starting weights
    versions: dict[str, str] = Field(default_factory=dict)  # at the coordinator that finished it

    def without_resumable(self) -> "Results":
        """Returns the results without the state from which a later run could continue the training.

        Only a finished run can be continued, and that state can be as large as one model for each site.
        """
        training = self.training and self.training.model_copy(update={"resumable": None})
        return self.model_copy(update={"training": training})

    @property
    def has_usable_model(self) -> bool:
        """False before the first round of training has been committed, while `model` is only the starting point."""
        return bool(self.training or not self.experiment.spec.train)
