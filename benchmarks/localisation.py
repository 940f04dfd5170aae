"""How often the first site of a traced prediction holds its label: over the whole run, against TraceFL's one round.

After every round, both trace the same fresh test examples that the round's model gets right. The published measure asks
that the first site holds 10 or more training examples of the label, and the strict one that no site holds more. Both
scores choose among the sites of that round, which are all that TraceFL can name. `everyone` lets the whole run's score
choose among all sites that have trained, as `fedcore trace` does. `added` ranks by plain integrated gradients. The
label counts are used only to judge the rankings.
"""

import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks.data import by_site, first_of
from benchmarks.runs import experiment_of, kept, run
from fedcore.analyses.provenance.rankings import SiteScore
from fedcore.analyses.provenance.tracing import trace_round, trace_whole_run
from fedcore.analyses.training.logit_adjustment import informative_examples
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from fedcore.local.cores import usable_cores
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.models.inputs import Input
from fedcore.models.networks import network_of
from fedcore.runs.folder import read_model, read_summary
from fedcore.runs.tracers import read_contributions

ROUNDS, ENOUGH = 5, 10
FOLDER = Path("build/localisation")
Judged = dict[str, dict[str, float]]  # by score, and then by measure


class Setting(NamedTuple):
    name: str
    data: str
    examples: int  # how many of the dataset's first examples are used
    model: dict[str, Any]
    train: dict[str, Any]
    sites: int
    split: str
    sampled: int = 10
    traced: int = 20  # in each round


SMALL = {"name": "small_cnn", "imageSize": 28}, {"batchSize": 32, "learningRate": 2e-3, "mixedPrecision": False}
RESNET = {"name": "resnet18", "imageSize": 48}, {"batchSize": 32}
DENSENET = {"name": "densenet121", "imageSize": 61, "pretrained": False}, {"batchSize": 32}
BERT = {"name": "hf:sentence-transformers/all-MiniLM-L6-v2", "maxTokens": 24}, {"batchSize": 32, "learningRate": 2e-4}
FROZEN = {"batchSize": 16, "learningRate": 1e-3, "freezeBackbone": True}
DISTILBERT = {"name": "hf:distilbert/distilbert-base-uncased", "maxTokens": 24}, FROZEN
GPT = {"name": "hf:distilbert/distilgpt2", "maxTokens": 24}, FROZEN
SEED = 0  # seed 1 was used to develop the method, so it is not measured
SETTINGS = [
    Setting("mnist-cnn-10-a", "mnist", 10000, *SMALL, 10, "dirichlet:0.1", traced=100),
    Setting("mnist-cnn-10-b", "mnist", 10000, *SMALL, 10, "dirichlet:1", traced=100),
    Setting("mnist-cnn-100", "mnist", 20000, *SMALL, 100, "dirichlet:0.3,overlap:3", traced=100),
    Setting("mnist-cnn-1000", "mnist", 20000, *SMALL, 1000, "dirichlet:0.3,overlap:30", sampled=20, traced=100),
    Setting("pneumonia-cnn-10", "pneumoniamnist", 2690, *SMALL, 10, "dirichlet:0.5", traced=100),
    Setting("dbpedia-gpt-10", "dbpedia14", 2800, *GPT, 10, "dirichlet:0.7", traced=60),
    Setting("dbpedia-distilbert-100", "dbpedia14", 2800, *DISTILBERT, 100, "dirichlet:0.1,overlap:10", traced=60),
    Setting("dbpedia-bert-10", "dbpedia14", 2800, *BERT, 10, "dirichlet:0.3"),
    Setting("pneumonia-resnet-10", "pneumoniamnist", 2690, *RESNET, 10, "dirichlet:0.3"),
    Setting("cifar-resnet-10", "cifar10", 4000, *RESNET, 10, "dirichlet:0.3"),
    Setting("cifar-resnet-100", "cifar10", 10000, *RESNET, 100, "dirichlet:0.1,overlap:4"),
    Setting("cifar-densenet-10", "cifar10", 3000, *DENSENET, 10, "dirichlet:0.5"),
]


def measure() -> Iterator[dict[str, Any]]:
    with ProcessPoolExecutor(usable_cores(), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        by_setting = list(pool.map(_kept_rounds, SETTINGS))
    for setting, rounds in zip(SETTINGS, by_setting, strict=True):
        yield _row(f"localisation/{setting.name}", _mean(rounds))
    yield _row("localisation", _mean([_mean(rounds) for rounds in by_setting]))
    plot([_mean(list(of_round)) for of_round in zip(*by_setting, strict=True)], FOLDER / "rounds.svg")


def judged_rounds(setting: Setting, folder: Path, seed: int = SEED) -> list[Judged]:
    data = first_of(setting.data, setting.examples, folder.with_name(f"{folder.name}-data"))
    experiment = experiment_of(
        seed=seed,
        model=setting.model,
        train={"rounds": ROUNDS, "localEpochs": 1, **setting.train},
        participation={"fraction": setting.sampled / setting.sites},
        provenance={"keepRounds": ROUNDS, "maxGigabytes": 16, "sampleSize": 1},
    )
    run(folder, experiment, "--data", data, "--sites", setting.sites, "--split", setting.split)
    shards = Sharding.parse(setting.split).partition(manifest := scan(data), setting.sites, seed)
    held = {
        site: Counter(example.label for example in shard.examples if example.split == "train")
        for site, shard in by_site(shards).items()
    }
    freeze(manifest, folder.with_name(f"{folder.name}-test"))
    dataset, judged = Dataset(folder.with_name(f"{folder.name}-test")), []
    for number, (model, whole, updates) in enumerate(replayed(folder, held)):
        inputs = right_answers(model, dataset, setting.traced, np.random.default_rng([seed, number]))
        ours, peers = list(trace_whole_run(model, whole, inputs, False)), trace_round(model, updates, inputs, False)
        present = set(updates.sites)
        firsts = {
            "ours": [(t.label, next(one.site for one in t.sites if one.site in present)) for t in ours],
            "added": [(t.label, max((o for o in t.sites if o.site in present), key=_added).site) for t in ours],
            "traceFL": [(t.label, t.sites[0].site) for t in peers],
            "random": [(t.label, site) for t in ours for site in present],
        }
        judged.append(
            {score: judge(pairs, {site: held[site] for site in present}) for score, pairs in firsts.items()}
            | {"everyone": judge([(t.label, t.sites[0].site) for t in ours], {s: held[s] for s in whole.sites})}
        )
        left, change = np.abs([(t.remainder or 0, t.change or 0) for t in ours]).T
        judged[-1]["sum"] = {"remainder": left.sum() / change.sum(), "within2Percent": fmean(left <= 0.02 * change)}
    return judged


def replayed(folder: Path, held: dict[str, Counter[str]]) -> Iterator[tuple[Classifier, Contributions, Contributions]]:
    """Each round's model, the whole run's contributions as if it had ended there, and the round's single updates."""
    model, totals = read_model(folder), dict[str, np.ndarray]()
    first, is_adjusted = read_contributions(folder, model).weights, read_summary(folder)["train"].get("adjustedLogits")
    labels = {site: np.repeat(range(len(own)), list(own.values())) for site, own in held.items() if own}
    sizes = {site: informative_examples(own) if is_adjusted else len(own) for site, own in labels.items()}
    for number in range(1, ROUNDS + 1):
        updates = read_contributions(folder, model, number)
        examples = sum(sizes[site] for site in updates.sites)
        for site, update in zip(updates.sites, updates.by_site, strict=True):
            totals[site] = totals.get(site, 0) + update * (sizes[site] / examples)
        stacked, change = np.stack(list(totals.values())), updates.weights - first
        assert np.linalg.norm(stacked.sum(axis=0) - change) < 1e-3 * np.linalg.norm(change), "the run weighed otherwise"
        whole = Contributions(layout=updates.layout, weights=first, sites=list(totals), by_site=stacked)
        yield model.with_weights(model.weights | updates.layout.weights(updates.weights)), whole, updates


def right_answers(model: Classifier, dataset: Dataset, count: int, random: np.random.Generator) -> list[Input]:
    card, network, examples, found = model.card, network_of(model), dataset.examples("test"), []
    for example in (examples[index] for index in random.permutation(len(examples))):
        if card.classes[network.logits(dataset.prepared(example, card.preparation)[None]).argmax()] == example.label:
            content = dataset.text(example) if card.reads_texts else dataset.image(example)
            found.append(Input(example.file, example.digest, content))
        if len(found) == count:
            break
    return found


def judge(firsts: list[tuple[str, str]], held: dict[str, Counter[str]]) -> dict[str, float]:
    """`firsts` pairs a prediction's label with the site that came first for it."""
    most = {label: max(own[label] for own in held.values()) for label, _ in firsts}
    return {
        "published": fmean(held[site][label] >= ENOUGH for label, site in firsts),
        "strict": fmean(held[site][label] == most[label] for label, site in firsts),
    }


def plot(rounds: list[Judged], file: Path) -> None:
    from matplotlib.figure import Figure

    figure, numbers = Figure(figsize=(8, 3), layout="constrained"), range(1, len(rounds) + 1)
    titles = {"published": "The first site holds the label", "strict": "It holds the most of the label"}
    for axes, (kind, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for score, name in {"ours": "Whole run", "traceFL": "One round (TraceFL)", "random": "Random guess"}.items():
            axes.plot(numbers, [100 * judged[score][kind] for judged in rounds], marker="o", label=name)
        axes.set(title=title, xlabel="Round", xticks=numbers, ylim=(0, 103))
    figure.axes[0].set_ylabel("% of traced predictions")
    figure.axes[0].legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def _added(one: SiteScore) -> float:
    return one.added or 0


def _kept_rounds(setting: Setting) -> list[Judged]:
    rounds = kept(FOLDER / f"{setting.name}.json", partial(judged_rounds, setting, FOLDER / setting.name))
    shutil.rmtree(FOLDER / setting.name / "private/provenance", ignore_errors=True)  # gigabytes
    return rounds


def _mean(several: list[Judged]) -> Judged:
    return {
        score: {kind: fmean(one[score][kind] for one in several) for kind in kinds}
        for score, kinds in several[0].items()
    }


def _row(name: str, judged: Judged) -> dict[str, Any]:
    ours, peer = judged["ours"]["strict"], judged["traceFL"]["strict"]
    ratio = ours / peer if peer else None
    return {"name": name, "ours": ours, "peer": peer, "unit": "strict accuracy", "ratio": ratio, "all": judged}
