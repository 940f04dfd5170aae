"""A run's dossier: a model card, and the items of two reporting guidelines, as far as the run can fill them in."""

from importlib.resources import files
from pathlib import Path
from typing import Literal, NamedTuple

import yaml

from fedcore.core.files import write_whole
from fedcore.models.tensor_files import weights_digest
from fedcore.report.page import templates
from fedcore.runs.facts import facts_of
from fedcore.runs.folder import read_experiment, read_model, read_summary
from fedcore.runs.layout import DOSSIER

# After Mitchell et al. 2019. Its rows have the form of the items in checklists.yaml, with no number.
MODEL_CARD = [
    ["", "The model", "model inputs outputs decision file"],
    ["", "Intended use, and uses that it is not for"],
    ["", "Data", "sites counts labels disjoint +"],
    ["", "Training", "recipe start selection imbalance updating"],
    ["", "Performance", "performance uncertainty by_site"],
    ["", "Performance by group of patients", "groups"],
    ["", "Performance at sites that took no part", "external"],
    ["", "Privacy", "privacy"],
    ["", "Known concerns", "concerns +"],
    ["", "In use", "drift +"],
    ["", "Ethical considerations"],
]


class Item(NamedTuple):
    number: str
    topic: str
    state: Literal["Filled in", "In part", "Open"]
    sentences: list[str]


def write_dossier(folder: Path) -> Path:
    """Writes dossier.html and returns its path. It uses no private file, so it is as safe to share as the report."""
    run, model = read_summary(folder), read_model(folder)
    facts = facts_of(run, read_experiment(folder).spec, model.card)
    guidelines = yaml.safe_load(files(__package__).joinpath("checklists.yaml").read_text())
    page = (
        templates()
        .get_template("runs/dossier.html.jinja")
        .render(
            run=run,
            digest=weights_digest(model.weights),
            card=[_item(facts, *row) for row in MODEL_CARD],
            checklists={
                name: (own["source"], [_item(facts, *row) for row in own["items"]]) for name, own in guidelines.items()
            },
        )
    )
    write_whole(folder / DOSSIER, page.encode(errors="replace"))
    return folder / DOSSIER


def _item(facts: dict[str, str | None], number: str, topic: str, needs: str = "") -> Item:
    sentences = [sentence for name in needs.removesuffix("+").split() if (sentence := facts[name])]
    return Item(
        number, topic, "Open" if not sentences else "In part" if needs.endswith("+") else "Filled in", sentences
    )
