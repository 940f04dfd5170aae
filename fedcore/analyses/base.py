"""What a package's analysis is, and what it gives."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from fedcore.core.values import Value
from fedcore.data.manifest import Split
from fedcore.models.classifier import Classifier
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.spec.sections import Section


def _plain(cell: Any) -> Any:
    cell = cell.item() if isinstance(cell, np.generic) else cell
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell


class Table(Value):
    """It becomes a section of the report, a CSV file and a part of summary.json."""

    title: str
    columns: list[str]
    rows: list[list[Annotated[str | int | float | None, BeforeValidator(_plain)]]]
    findings: list[str] = Field(default_factory=list)  # sentences for the top of the report

    @model_validator(mode="after")
    def _is_even(self) -> Self:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError(f"each row must have {len(self.columns)} cells, one for each column")
        return self


class Analysis(Section):
    """Its fields are its settings in the Experiment."""

    @abstractmethod
    async def run(self, fed: Federation, model: Classifier) -> Table:
        """At the coordinator. After a restart it runs again, and must ask the same things in the same order."""


class Answer(NamedTuple):
    content: np.ndarray | str  # (height, width, 3) bytes, or a text
    label: int  # among the model's classes
    logits: np.ndarray  # for each of those


def answers(model: Classifier, site: Site, splits: Sequence[Split] = ("test",)) -> Iterator[Answer]:
    """At a site: each of its examples, with what the model makes of it."""
    from fedcore.models.networks import network_of

    card, network, data = model.card, network_of(model), site.data
    examples = data.examples(*splits, classes=card.classes)
    for start in range(0, len(examples), network.batch_size):
        site.progress(start, len(examples))
        batch = examples[start : start + network.batch_size]
        logits = network.logits(np.stack([data.prepared(example, card.preparation) for example in batch]))
        for example, row in zip(batch, logits[:, card.outputs], strict=True):
            content = data.text(example) if card.reads_texts else data.image(example)
            yield Answer(content, card.classes.index(example.label), row)
