"""`Analysis`: the interface of every part of a run that follows the census, built in or from a plug-in."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

import fedcore.analyses.census.intensity  # noqa: F401  (registers its tasks wherever an analysis is loaded)
from fedcore.analyses.census.workflow import Census
from fedcore.core.errors import InputError
from fedcore.core.values import IfSet, Value
from fedcore.data.manifest import Split
from fedcore.models.classifier import Classifier, Repairing, Undoing, Upload
from fedcore.models.predicting import problem_of
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.report.charts import COLOURS
from fedcore.report.section import ReportSection
from fedcore.spec.experiment import Experiment, Spec
from fedcore.spec.sections import Section

if TYPE_CHECKING:
    from fedcore.analyses.training.workflow import Observer

T = TypeVar("T")
Stage = Literal["training", "evaluation", "explanation"]


def _plain(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


class Chart(Value):
    """A chart of a `Table`'s columns. It is data: the report draws it, and no code of the plug-in runs there.

    Args:
        title: The heading, which is also the picture's alternative text.
        x: The name of the column along the x axis.
        y: The names of up to 8 columns of numbers, one for each series. A cell of `None` is left out.
        kind: "bar", which shows the first 100 rows, or "line".

    Example:
        >>> Chart(title="Accuracy by age", x="Age", y=["Accuracy"], kind="line")
    """

    title: str
    x: str
    y: list[str] = Field(min_length=1, max_length=len(COLOURS))
    kind: Literal["bar", "line"] = "bar"


class Table(Value):
    """A plug-in's result. It becomes a section of the report, a CSV file and a part of summary.json.

    Args:
        title: The section's heading.
        columns: The columns' names.
        rows: A cell for each column: text, a number or `None`. NaN and infinities become `None`.
        findings: Sentences for the top of the report.
        charts: Charts of the columns, shown above the table.

    Example:
        >>> chart = Chart(title="Accuracy by age", x="Age", y=["Accuracy"])
        >>> Table(title="Age", columns=["Age", "Accuracy"], rows=[["under 50", 0.9], ["50 on", 0.8]], charts=[chart])
    """

    title: str
    columns: list[str]
    rows: list[list[Annotated[str | int | float | None, BeforeValidator(_plain)]]]
    findings: list[str] = Field(default_factory=list)
    charts: Annotated[list[Chart] | None, IfSet] = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row must have {len(self.columns)} cells, one for each column")
        for chart in self.charts or []:
            for name in (chart.x, *chart.y):
                if name not in self.columns:
                    raise ValueError(f'the chart "{chart.title}" names "{name}", which is not a column')
                if name in chart.y and any(isinstance(row[self.columns.index(name)], str) for row in self.rows):
                    raise ValueError(f'the chart "{chart.title}" plots "{name}", which must hold numbers or None')
        return self


@dataclass
class RunContext:
    """What the analyses of a run share at the coordinator. A replay rebuilds it, so it is never stored.

    Args:
        experiment: What was asked for.
        census: The sites, their classes and their counts. It gains the sites that join on the way.
        model: The starting model before training, and the best round's after it.
        upload: The weights that came with the run, if any.
        dictionary: The file of an earlier run's concept dictionary, if one came with the run.
        pool: The site that holds all the data for a centralised baseline, if there is one.
        tables: The results of the plug-ins that have run, by their names.

    Example:
        >>> sites = fed.among(context.census.sites_with("test"))
        >>> total = await sites.sum("hits", CountHits(model=context.model))
    """

    experiment: Experiment
    census: Census
    model: Classifier
    upload: Upload | None = None
    dictionary: bytes | None = None
    pool: str | None = None
    tables: dict[str, Table] = field(default_factory=dict)
    _results: list[object] = field(default_factory=list, init=False)

    @property
    def spec(self) -> Spec:
        return self.experiment.spec

    @property
    def undoing(self) -> Undoing | None:
        """The site to unlearn, with its contributions, if the run is a `fedcore undo`."""
        return self.upload.undoing if self.upload else None

    @property
    def repairing(self) -> Repairing | None:
        """The shortcuts to remove, if the run is a `fedcore repair`."""
        return self.upload.repairing if self.upload else None

    @property
    def goes_on(self) -> bool:
        """Whether the run starts from an earlier run's model: in either of those ways, or by `--from`."""
        return bool(self.upload and self.upload.earlier)

    def add(self, result: object) -> None:
        """Keeps a result or a plan for later stages and analyses, which find it by its type."""
        self._results.append(result)

    def get(self, kind: type[T]) -> T | None:
        """The latest result of this type, or None if no analysis has given one."""
        return next((result for result in reversed(self._results) if isinstance(result, kind)), None)

    def require(self, kind: type[T]) -> T:
        """The latest result of this type, which an earlier stage must have given."""
        if (result := self.get(kind)) is None:
            raise LookupError(f"No analysis has given a {kind.__name__}.")
        return result


class Analysis(Section):
    """A part of a run. Its methods run at the coordinator, and ask the sites through `fed`.

    A plug-in overrides `run`, or `run_in_context` if it needs more than the model. After a restart every method is
    called again and gets the journal's answers, so it must ask the same things in the same order.

    Args:
        **settings: A subclass's fields, which the Experiment sets under `spec.analyses.NAME`. The built-in analyses
            have none, and read their own sections of the Experiment.

    Example:
        >>> class Hits(Analysis):
        ...     title: str = "Hits"
        ...
        ...     async def run(self, fed: Federation, model: Classifier) -> Table:
        ...         total = await fed.sum("hits", CountHits(model=model))
        ...         return Table(title=self.title, columns=["Right"], rows=[[total.right]])
    """

    # These two attributes, `is_requested` and `round_observer` are read only of the built-in analyses.
    run_stage: ClassVar[Stage] = "explanation"
    report_sections: ClassVar[tuple[ReportSection, ...]] = ()

    @classmethod
    def is_requested(cls, context: RunContext) -> bool:
        """Whether the run asks for this analysis."""
        return True

    async def before_training(self, fed: Federation, context: RunContext) -> None:
        """Checks the settings against the sites and the starting model, so that a mistake costs no training.

        Args:
            fed: The run's sites.
            context: The census and the starting model.
        """

    def round_observer(self, context: RunContext) -> "Observer[Any] | None":
        """What looks at the model after each round of training. A round commits the state of one observer only."""
        return None

    async def run_in_context(self, fed: Federation, context: RunContext) -> object:
        """Does the analysis's work. By default it calls `run` with the model.

        Args:
            fed: The run's sites.
            context: The census, the model and the earlier analyses' results.

        Returns:
            The result, which later analyses find in the context. A plug-in must return a `Table`.
        """
        return await self.run(fed, context.model)

    async def run(self, fed: Federation, model: Classifier) -> Table:
        """The short form of `run_in_context`.

        Args:
            fed: The run's sites.
            model: The run's best model.

        Returns:
            The table for the report.
        """
        raise NotImplementedError


class Answer(NamedTuple):
    content: np.ndarray | str  # (height, width, 3) bytes, or a text
    label: Any  # the target: the index of its class, a 1 or 0 for each label, or its number in standard units
    logits: np.ndarray  # for each of those


def answers(model: Classifier, site: Site, splits: Sequence[Split] = ("test",)) -> Iterator[Answer]:
    """Runs the model over a site's examples. Call it in a task's `run`.

    Args:
        model: The model that the task carries.
        site: The site that the task runs at.
        splits: Which of "train", "val" and "test" to read.

    Returns:
        For each example its `content`, as an RGB array or a text, the index of its `label`, and the `logits`. With
        several labels, `label` has a 1 or 0 for each. A number and its one logit are in `card.value_scale`'s units.

    Example:
        >>> right = sum(logits.argmax() == label for _, label, logits in answers(model, site))
    """
    from fedcore.analyses.loader import logits_by_example
    from fedcore.models.networks import network_of

    card, network, data = model.card, network_of(model), site.data
    if card.segments:
        raise InputError("answers() is for classifiers, and this model predicts masks. Remove the plug-in.")
    for example, logits in logits_by_example(network, site, data.examples(*splits, classes=card.classes)):
        content = data.text(example) if card.reads_texts else data.scaled(card.imaging.scale).image(example)
        (target,) = problem_of(card).targets([example], card.classes)
        yield Answer(content, target if target.ndim else target.item(), logits)
