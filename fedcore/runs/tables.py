"""The report's tables as CSV, at full precision."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence

from fedcore.analyses.census.section import by_site
from fedcore.analyses.concepts.section import images_with
from fedcore.core.values import Json

Rows = Iterable[Sequence[object]]
FIGURES = ["images", "accuracy", "macroF1", "weightedF1", "sensitivity", "specificity", "auroc"]
FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r']")  # noqa: RUF001


def csv_files(run: Json) -> dict[str, bytes]:
    """By name, for the tables that have rows."""
    tables = {name: list(rows) for name, rows in _tables(run)}
    return {name: _as_csv(rows) for name, rows in tables.items() if len(rows) > 1}


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    test, classes, traced = run["test"] or {}, run["classes"], run["provenance"] or {}
    parts = [(part, run[part]) for part in ("test", "personalised", "external") if run[part]]
    places = [
        (part, site, own) for part, all_ in parts for site, own in [(None, all_), *(all_["bySite"] or {}).items()]
    ]
    yield "performance", _of(["part", "site", *FIGURES], ({**own, "part": p, "site": site} for p, site, own in places))
    by_class = ({**own, "part": part, "class": name} for part, all_ in parts for name, own in all_["byClass"].items())
    yield "classes", _of(["part", "class", "images", "sensitivity", "specificity", "auroc"], by_class)
    yield "confusion", _confusion(test, classes) if test else []
    yield (
        "baselines",
        _of(["kind", "site", "bestRound", *FIGURES], (one | (one["test"] or {}) for one in run["baselines"])),
    )
    yield "rounds", _rounds(run)
    readings = (run["monitor"] or {}).get("rounds", [])
    means = (one | {key: one[key]["mean"] for key in ("deletionAuc", "faithfulness")} for one in readings)
    yield "monitor", _of(["round", "images", "deletionAuc", "faithfulness"], means)
    yield "concepts", _concepts(run)
    yield "sites", _sites(run)
    blamed = (one | site for one in traced.get("mistakes", []) for site in one["sites"])
    yield "mistakes", _of(["class", "takenFor", "count", "of", "site", "score", "share"], blamed)
    records = ({"site": site, **vars(record)} for site, record in sorted(by_site(run["steps"]).items()))
    yield "participation", _of(["site", "counted", "missing", "rejected"], records)
    for number, table in enumerate(run["analyses"].values(), 1):
        yield f"analysis-{number}", [table["columns"], *table["rows"]]


def _confusion(test: Json, classes: list[str]) -> Rows:
    if test["confusion"] is None:
        cells = ([classes[true], classes[predicted], count] for true, predicted, count in test["confusionCells"])
        return [["class", "predicted", "count"], *cells]
    return [["class", *classes], *([name, *row] for name, row in zip(classes, test["confusion"], strict=True))]


def _rounds(run: Json) -> Rows:
    counted = (
        one
        | {key: len(one[key]) for key in ("sites", "missing", "rejected")}
        | {f"val{k[0].upper()}{k[1:]}": v for k, v in (one["val"] or {}).items()}
        for one in (run["train"] or {}).get("rounds", [])
    )
    about = ["round", "sites", "missing", "rejected", "learningRate", "trainLoss"]
    return _of([*about, "valAccuracy", "valMacroF1", "valWeightedF1", "valLoss"], counted)


def _concepts(run: Json) -> Rows:
    flat = (
        one["tcav"]
        | one
        | {
            "images": images_with(one),
            "tcav": one["tcav"]["score"],
            "taughtBy": next((row["site"] for row in one["taughtBy"]), None),
        }
        for one in run["concepts"]
    )
    about = ["id", "class", "name", "images", "effect", "area"]
    return _of([*about, "tcav", "sensitivity", "q", "significant", "cavAccuracy", "taughtBy"], flat)


def _sites(run: Json) -> Rows:
    splits, labels = ["train", "val", "test", "skipped"], run["labels"] or {}
    yield ["site", *splits, *(f"train: {name}" for name in run["classes"] if labels)]
    for site, counts in run["sites"].items():
        yield [site, *(counts[split] for split in splits), *(labels[site][name] for name in run["classes"] if labels)]


def _of(columns: list[str], records: Iterable[Json]) -> Rows:
    return [columns, *([record.get(column) for column in columns] for record in records)]


def _as_csv(rows: Rows) -> bytes:
    """The mark at the start makes Excel read UTF-8."""
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as =1+1. After an apostrophe it is text."""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell
