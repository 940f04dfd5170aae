"""Sites whose examples have planted logits, so that a whole evaluation runs on the real bus without a network."""

from contextlib import asynccontextmanager
from itertools import compress, count
from pathlib import Path

import numpy as np

from fedcore.analyses.base import RunContext
from fedcore.analyses.census.protection import protected
from fedcore.analyses.census.workflow import take_census
from fedcore.analyses.evaluation.analysis import EvaluationAnalysis
from fedcore.analyses.evaluation.summary import warnings
from fedcore.data.manifest import Example, Manifest, Origin
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.targets import joined
from fedcore.models.classifier import Classifier, ModelConfig
from fedcore.pipeline.conduct import _results
from fedcore.problems.value_scale import ValueScale
from fedcore.runs.summary import summarise
from fedcore.site.policy import SIMULATION_POLICY
from tests.harness import experiment_of, federation
from tests.privacy.hubs import deployed

AGES = ValueScale(centre=50, spread=10)
MODES = {
    "one owner": (SIMULATION_POLICY, False),
    "deployed": (deployed(), None),
    "secure aggregation": (deployed(), True),
}


class Planted:
    def __init__(self, monkeypatch, classes, task="multiclass"):
        self.task = task
        self.classes, self.examples, self.logits, self.targets, self._numbers = classes, {}, {}, {}, count()
        monkeypatch.setattr("fedcore.site.data_seal.scan", self._scan)
        monkeypatch.setattr("fedcore.analyses.evaluation.tasks._logits", self._logits)

    def add(self, site, split, label, rows, **groups):
        """One patient, with an example for each row of logits. The label is an index, a row of 1s and 0s or a value."""
        written, value = self._written(label)
        patient, pairs = f"patient {next(self._numbers)}", tuple((name, str(value)) for name, value in groups.items())
        for row in rows:
            self.logits[name := str(next(self._numbers))] = row
            self.targets[name] = label
            example = Example(name, None, written, name, split, patient=patient, groups=pairs, value=value)
            self.examples.setdefault(site, []).append(example)

    def pooled(self, split, keep=lambda site, example: True):
        found = [e for site, own in self.examples.items() for e in own if e.split == split and keep(site, e)]
        return np.array([self.logits[e.file] for e in found]), np.array([self.targets[e.file] for e in found])

    def model(self):
        layout = {"width": len(self.classes), "classes": self.classes, "outputs": list(range(len(self.classes)))}
        card = ModelConfig(
            architecture="small_cnn", head="dense", preparation=ResizeCrop(size=32), task=self.task, **layout
        )
        card = card.model_copy(update={"value_scale": AGES if self.task == "regression" else None})
        return Classifier(card=card, weights={})

    @asynccontextmanager
    async def hub(self, server, folder, mode, **spec):
        policy, is_secure = MODES[mode]
        participation = {"sites": len(self.examples)} | spec.pop("participation", {})
        self.experiment = experiment_of(participation=participation, privacy={"secureAggregation": is_secure}, **spec)
        async with federation(server, folder, {site: Path(site) for site in self.examples}, started=[]) as self.bed:
            for site in self.examples:
                await self.bed.start(site, policy=policy)
            fed, spec = self.bed.coordinator(self.experiment.spec), self.experiment.spec
            self.census = await protected(fed, await take_census(fed, spec), spec, is_undo=False)
            yield fed.under(self.census.protection_of(spec))

    async def evaluated(self, server, folder, mode, **spec):
        """The summary of a run that only evaluates. Its results and the evaluation's warnings are kept."""
        async with self.hub(server, folder, mode, **spec) as fed:
            context = RunContext(self.experiment, self.census, self.model())
            context.add(await EvaluationAnalysis().run_in_context(fed, context))
            self.results = _results(context, "", await fed.participation_by_step())
        self.warnings = list(warnings(self.results.evaluation))
        return summarise(self.results)

    def _written(self, label):
        if self.task == "regression":
            return self.classes[0], label
        return joined(compress(self.classes, label)) if self.task == "multilabel" else self.classes[label], None

    def _scan(self, dataset, *_, **__):
        return Manifest(
            origins=[Origin(str(dataset.path))],
            examples=self.examples[dataset.path.name],
            task="multiclass" if self.task == "ordinal" else self.task,
        )

    def _logits(self, model, site, splits, more, has_fixed_features, is_exact):
        examples = [one for split in splits for one in site.data.examples(split, classes=self.classes)] + more
        return np.array([self.logits[example.file] for example in examples]).reshape(-1, len(self.classes))


def with_a_rare_class(monkeypatch, cases_by_site, split="test"):
    """The model is right about two common classes, and never finds the third."""
    planted = Planted(monkeypatch, ["a", "b", "rare"])
    for site, rare in cases_by_site.items():
        for label, patients in [(0, 6), (1, 6), (2, rare)]:
            for _ in range(patients):
                planted.add(site, split, label, [3 * np.eye(3)[label % 2]])
        for _ in range(7):
            planted.add(site, "train", 2, [np.zeros(3)])
    return planted
