"""The search for label errors: its lists on CIFAR-10N's human errors, and how often it names a site, rightly or not.

The lists come from whole runs. The sites are tested many times, so that calls the analysis's mathematics directly.
"""

import csv
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import cross_val_predict

from benchmarks.data import real_data
from benchmarks.rows import Row
from benchmarks.runs import experiment_of, run
from fedcore.analyses.label_errors.confident_learning import ClassScores, doubts_in
from fedcore.analyses.label_errors.margins import Margins
from fedcore.analyses.label_errors.ridge import LeftOut, Moments, Ridge
from fedcore.analyses.label_errors.suspects import Suspect, compare_sites
from fedcore.analyses.label_errors.tasks import Labelled, Reading
from fedcore.core.files import cache_folder
from fedcore.data.cache import Cache
from fedcore.data.corrections import DECISION, DIGEST, LEAVE_OUT
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import SPLITS, Manifest
from fedcore.data.partition import Sharding, by_site
from fedcore.data.scanning import scan, sites_in
from fedcore.protocol.site import Site, State, seeded
from fedcore.protocol.sums import added
from fedcore.spec.dataset import DatasetSpec
from fedcore.spec.label_errors import LabelErrorSpec

FOLDER, SITES, COLUMNS = Path("build/labels"), 10, ("aggre_label", "random_label1", "worse_label")
SEEDS, CAMERAS = range(2000, 2020), 1000  # development used lower seeds, and the other two people's labels
PER_CLASS, MISLABELLED = 110, 0.4
MALIGNANT = {"akiec", "bcc", "mel"}
Sites = list[Labelled]


def measure() -> Iterator[Row]:
    yield from naming_rates(SEEDS)
    for column in COLUMNS:
        yield from _lists(column)


def _lists(column: str) -> Iterator[Row]:
    from cleanlab.filter import find_label_issues

    data, is_wrong = _cifar10n(column)
    spec = {"model": {"name": "resnet18", "imageSize": 64}, "train": {"rounds": 5, "freezeBackbone": True}}
    first = run(folder := FOLDER / column, experiment_of(**spec, labelErrors={}), "--data", data, "--sites", SITES)
    doubts = [row for table in sorted(folder.glob("private/review/*.csv")) for row in _rows(table)]
    listed, shares = {row["file"] for row in doubts}, Sharding().partition(scan(data), SITES, 0)
    examples, sites = [one for share in shares for one in share.examples], list(map(_labelled, shares))
    is_noisy = np.array([one.file == "train_images" for one in examples])

    def f1(is_listed: np.ndarray) -> float:
        truth = [is_wrong[one.row] for one in examples if one.file == "train_images"]
        return round(f1_score(truth, is_listed[is_noisy]), 3)

    features, labels, _ = map(np.concatenate, zip(*sites, strict=True))
    fits = (LogisticRegression(C=strength, max_iter=300) for strength in (1, 3, 10, 30))
    by_strength = (cross_val_predict(fit, features, labels, cv=5, method="predict_proba") for fit in fits)
    probabilities = min(by_strength, key=partial(log_loss, labels))
    ours = f1(np.array([one.place in listed for one in examples]))
    for name, peer in {
        "cleanlab-pooled": f1(find_label_issues(labels, probabilities, n_jobs=1)),
        "each-site-alone": f1(np.concatenate(list(map(_listed_alone, sites)))),
    }.items():
        yield {"name": f"labels/{column}/{name}", "ours": ours, "peer": peer, "unit": "F1", "ratio": ours / peer}
    if column == "worse_label":
        decided = [f"{row[DIGEST]},{LEAVE_OUT}" for row in doubts if row["split"] == "train"]
        (FOLDER / "left-out.csv").write_text("\n".join([f"{DIGEST},{DECISION}", *decided]))
        (cleaned := FOLDER / "cleaned.yaml").write_text(
            yaml.safe_dump({"path": data.name, "corrections": "left-out.csv"})
        )
        second = run(FOLDER / "without", experiment_of(**spec), "--data", cleaned, "--sites", SITES)
        after, before = second["test"]["accuracy"], first["test"]["accuracy"]
        yield {"name": "labels/without-the-listed", "ours": after, "peer": before, "unit": "accuracy"}


def _cifar10n(column: str) -> tuple[Path, np.ndarray]:
    """CIFAR-10 with that column as its training labels, and which of those are wrong. The test labels are right."""
    rows = sorted(_rows(real_data("cifar10n") / "labels.csv"), key=lambda row: int(row["row"]))
    given = np.array([int(row[column]) for row in rows])
    with np.load(real_data("cifar10") / "cifar10.npz") as whole:
        arrays: dict[str, Any] = dict(whole)
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.savez(file := FOLDER / f"{column}.npz", **{**arrays, "train_labels": given})
    return file, given != arrays["train_labels"].ravel()


def _listed_alone(site: Labelled) -> np.ndarray:
    ridge, [left_out] = _fitted([site])
    scores = ClassScores.of(logits := ridge.logits(left_out), site.labels)
    return np.isin(np.arange(len(logits)), doubts_in(logits, site.labels, scores.thresholds).rows)


def naming_rates(seeds: range) -> Iterator[Row]:
    settings: dict[str, Callable[[np.random.Generator], Sites]] = {
        "fundus": partial(_skewed, "fundus", ("glaucoma", "normal"), 1e6),
        "fundus-cameras": partial(_with_cameras, "fundus", ("glaucoma", "normal")),
        "pneumoniamnist-cameras": partial(_with_cameras, "pneumoniamnist", None),
        "cifar10-skew": partial(_skewed, "cifar10", None, 0.5),
        "fundus-skew": partial(_skewed, "fundus", ("glaucoma", "normal"), 0.5),
        "pacs": partial(_at_its_sources, "pacs", False),
        "ham10000": partial(_at_its_sources, "ham10000", False),
        "ham10000-malignant": partial(_at_its_sources, "ham10000", True),
    }
    for name, draw in settings.items():
        wrongly, rightly = 0, 0
        for random in map(np.random.default_rng, seeds):
            wrongly += bool(_suspects(sites := draw(random)))
            culprit, sites = _mislabelled(sites, random)
            rightly += {one.site for one in _suspects(sites)} == {str(culprit)}
        yield {"name": f"labels/{name}/right", "ours": wrongly, "of": len(seeds), "unit": "runs that name a site"}
        yield {"name": f"labels/{name}/wrong", "ours": rightly, "of": len(seeds), "unit": "runs that name it alone"}


def _mislabelled(sites: Sites, random: np.random.Generator) -> tuple[int, Sites]:
    """One site keeps at most PER_CLASS of each class, and gives some of one that has so many another class's label.

    If no class has so many, it is the largest.
    """
    classes = _classes(sites)
    sizes = np.array([np.bincount(own.labels, minlength=classes) for own in sites])
    choices = np.argwhere(sizes >= min(PER_CLASS, sizes.max()))
    at, truth = random.choice(choices)
    own = _some(sites[at], _first_of_each(sites[at].labels, PER_CLASS, random))
    rows = random.permutation(np.flatnonzero(own.labels == truth))
    own.labels[rows[: round(MISLABELLED * len(rows))]] = random.choice(np.delete(np.arange(classes), truth))
    return at, [*sites[:at], own, *sites[at + 1 :]]


def _with_cameras(name: str, classes: tuple[str, ...] | None, random: np.random.Generator) -> Sites:
    """Three of eight simulated sites, whose cameras differ as much as `--split feature:1` lets them."""
    sites = _dealt(name, classes, 8, CAMERAS)
    return [_some(sites[at], _first_of_each(sites[at].labels, PER_CLASS, random)) for at in random.choice(8, 3, False)]


def _skewed(name: str, classes: tuple[str, ...] | None, alpha: float, random: np.random.Generator) -> Sites:
    """Four sites of a Dirichlet split."""
    [whole], count = _dealt(name, classes, 1, 0), 4
    whole = _some(whole, _first_of_each(whole.labels, count * PER_CLASS, random))
    edges = random.dirichlet([alpha] * count, _classes([whole])).cumsum(axis=1)
    homes = (random.random(len(whole.labels))[:, None] > edges[whole.labels]).sum(axis=1)
    return [_some(whole, homes == site) for site in range(count)]


def _at_its_sources(name: str, is_binary: bool, random: np.random.Generator) -> Sites:
    """A random 30% to 100% of each source's patients."""
    sites, classes = _sources(name)
    labels = np.array([name in MALIGNANT for name in classes], int) if is_binary else np.arange(len(classes))
    drawn = (_some(own, (random.random(len(own.labels)) < random.uniform(0.3, 1))[own.patients]) for own in sites)
    return [own._replace(labels=labels[own.labels]) for own in drawn]


@cache
def _dealt(name: str, classes: tuple[str, ...] | None, sites: int, seed: int) -> Sites:
    sharding = Sharding(feature=1 if sites > 1 else None)
    return list(map(_labelled, sharding.partition(scan(real_data(name), classes), sites, seed)))


@cache
def _sources(name: str) -> tuple[Sites, list[str]]:
    columns = {"site": "domain"} if name == "pacs" else {"label": "dx", "patient": "lesion_id", "site": "dataset"}
    spec = DatasetSpec.model_validate({"path": real_data(name) / "labels.csv", "columns": columns})
    classes = sorted((whole := scan(spec)).classes())
    return [_labelled(share, classes) for share in by_site(whole, sites_in(spec))], classes


def _labelled(manifest: Manifest, classes: list[str] | None = None) -> Labelled:
    size, classes = LabelErrorSpec().embed_size, classes or sorted(manifest.classes())
    with tempfile.TemporaryDirectory() as name:
        freeze(manifest, folder := Path(name))
        kept, state = Cache(cache_folder() / "segments"), State(folder, "", [])
        site = Site("site", Dataset(folder), kept, seeded(0), lambda done, total: None, {}, state)
        return Reading(classes=classes, splits=SPLITS, size=size, scale=None).labelled(site)


def _suspects(sites: Sites) -> list[Suspect]:
    ridge, left_out = _fitted(sites)
    margins = (
        Margins.of(ridge.logits(scored), own.labels, own.patients, scored.strangeness(ridge.penalty))
        for scored, own in zip(left_out, sites, strict=True)
    )
    return compare_sites({str(number): own for number, own in enumerate(margins)}).suspects


def _fitted(sites: Sites) -> tuple[Ridge, list[LeftOut]]:
    moments = [Moments.of(own.features, own.labels, _classes(sites)) for own in sites]
    total = added(moments[0], moments)
    left_out = [LeftOut(total, *own) for own in sites]
    return Ridge.best_by(total, np.sum([own.losses() for own in left_out], axis=0)), left_out


def _classes(sites: Sites) -> int:
    return 1 + max(own.labels.max(initial=0) for own in sites)


def _first_of_each(labels: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    return np.concatenate([random.permutation(np.flatnonzero(labels == one))[:count] for one in np.unique(labels)])


def _some(site: Labelled, rows: np.ndarray) -> Labelled:
    return Labelled(site.features[rows], site.labels[rows], np.unique(site.patients[rows], return_inverse=True)[1])


def _rows(table: Path) -> list[dict[str, str]]:
    with table.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))
