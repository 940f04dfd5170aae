"""`fedcore init`: an Experiment that suits a dataset's kind, size and balance, with a comment on each choice."""

import math
import re
import unicodedata
from collections import Counter
from os.path import commonpath
from pathlib import Path
from statistics import median_low

import numpy as np

from fedcore.analyses.census.classes import agree_on_task
from fedcore.analyses.concepts.clustering import AUTO_SIZES
from fedcore.analyses.training.case_mix import are_skewed
from fedcore.core.errors import InputError
from fedcore.data.class_names import class_key
from fedcore.data.quality import IMBALANCE_RATIO, imbalance
from fedcore.data.scanning import Scan

MAX_TINY_SIDE = 64  # pixels of an image's shorter side, up to which small_cnn is chosen
MIN_SIDE_FOR_CONCEPTS = 96  # pixels of an image's shorter side, from which concepts are turned on
MAX_SEGMENTED = 100  # the most images that a site segments, over all classes
MIN_FOR_AUTO = 10  # images of a class. Fewer bear few concepts, and with many classes `auto` sends large sums.
MAX_CHECKED = 10_000  # the most images for which labelErrors is turned on
VOLUMES_A_ROUND = 400  # at all sites together. With fewer, a site's round is hardly longer than its warm-up.
GENERIC_NAMES = {"data", "dataset", "labels", "metadata", "train"}
FOR_TEXTS = "hf:distilbert/distilbert-base-uncased"


def starter(paths: list[Path], scans: list[Scan]) -> tuple[str, str]:
    """Returns the name and the YAML of an Experiment for one dataset, or for each site's."""
    counts, scanned = _classes_of(scans), scans[0]
    name = _name_for(paths[0] if len(paths) == 1 else Path(commonpath(map(Path.resolve, paths))))
    if len({own.has_texts for own in scans}) > 1:
        raise InputError("Some sites have texts, and others images. Give one kind.")
    task = agree_on_task({str(path): own.inventory.task for path, own in zip(paths, scans, strict=True)}, None)
    if len(counts) < 2 and task not in ("regression", "segmentation"):
        raise InputError(f"{paths[0]} has only one class. Give the folder that directly holds the class folders.")
    total = sum(own.inventory.count("usable") for own in scans)
    side = median_low(own.inventory.usual_side() for own in scans)
    modality = scanned.inventory.modality()
    is_square = modality == "images" and task != "segmentation" and not scanned.has_texts
    is_skewed = task in ("multiclass", "ordinal") and _differ_in_classes(scans)
    if scanned.has_texts:
        model = [
            f"name: {FOR_TEXTS}  # for English. Any BERT or GPT-2 model on the Hugging Face hub will do.",
            "maxTokens: 128",
        ]
        train = ["rounds: 3", "localEpochs: 1", "batchSize: 16"]
    elif modality.startswith("volumes"):
        model = ["name: resnet18  # lifted to 3-D. It starts from ImageNet's weights."]
        train = [
            "rounds: 10",
            f"localEpochs: {min(4, math.ceil(VOLUMES_A_ROUND / total))}",
            "batchSize: 2",
            "augmentation: {}",
        ]
    elif side <= MAX_TINY_SIDE:
        model = [f"name: small_cnn  # the images are about {side} px", f"imageSize: {max(28, side)}"]
        train = ["rounds: 10", f"localEpochs: {1 if total > 10_000 else 3}", f"batchSize: {32 if total > 1000 else 8}"]
    else:
        model = [
            "name: resnet18  # it starts from ImageNet's weights",
            f"imageSize: {min(224, side - side % 32)}  # half as many take a quarter of the time",
        ]
        train = ["rounds: 10", "localEpochs: 1", f"batchSize: {16 if total > 1000 else 8}"]
    if task == "multilabel":
        train.append("selectBy: auroc  # the mean over the labels chooses the best round")
    elif is_skewed:
        train.append("logitAdjustment: true  # the sites' classes differ, and recognising a site must earn nothing")
    elif task == "segmentation":
        model[0] = f"{model[0].partition('  #')[0]}  # the encoder of a U-Net"
    elif (ratio := imbalance(counts)) >= IMBALANCE_RATIO:
        train.append(f"classWeights: true  # the largest class is {ratio:.0f} times the smallest")
    sections = (
        [] if scanned.has_texts or task == "segmentation" else ["monitor: {}  # where the model looks, round by round"]
    )
    if is_square and task != "regression":
        sections.append("shortcuts: {}  # whether it takes a camera's look or a mark for a class")
    if is_square and task in ("multiclass", "ordinal"):
        line = "labelErrors: {}  # which labels each site should read again"
        sections.append(
            line if total <= MAX_CHECKED else f"# {line}. It takes about {total // 1500} minutes on one core."
        )
    if is_square and side >= MIN_SIDE_FOR_CONCEPTS:
        images = max(3, min(30, MAX_SEGMENTED // len(counts), total // len(counts) // 4))
        per_class = "auto" if images >= MIN_FOR_AUTO else min(AUTO_SIZES[0], images)
        sections += [
            "concepts:  # what it relies on",
            f"  imagesPerClass: {images}  # at each site. Each takes seconds on a CPU.",
            f"  perClass: {per_class}  # too many would cut one thing into parts that are not found again",
            "provenance:  # which site taught it that",
            "  leastEffect: 1  # trace only the concepts that matter",
        ]
    else:
        sections.append("provenance: {}  # which site taught the model what")
    targets = {
        "multilabel": f"with any of {len(counts)} labels",
        "regression": "with a number to predict",
        "segmentation": "with masks",
    }.get(task, f"in {len(counts)} classes")
    if task == "multilabel":
        sections[:0] = [
            "evaluation:",
            "  operatingPoint: {sensitivity: 0.8}  # for each label. At a probability of 0.5, rare ones are missed.",
        ]
    lines = [
        f"# For {total:,} {'texts' if scanned.has_texts else modality} {targets}.",
        "apiVersion: fedcore.dev/v1alpha1",
        "kind: Experiment",
        "metadata:",
        f'  name: "{name}"',
        "spec:",
        f'  dataset: "{name}"  # a name that each site maps to its own files',
        *["  task: segmentation"] * (task == "segmentation"),
        "  model:",
        *(f"    {line}" for line in model),
        "  train:",
        *(f"    {line}" for line in train),
        *(f"  {line}" for line in sections),
    ]
    return name, "\n".join([*lines, ""])


def _classes_of(scans: list[Scan]) -> Counter[str]:
    """The sizes of the classes at all the sites together, however each site spells them."""
    counts = Counter[str]()
    for scanned in scans:
        counts.update({class_key(name): count for name, count in scanned.inventory.classes().items()})
    return counts


def _differ_in_classes(scans: list[Scan]) -> bool:
    """Whether some site's class shares are far from those of all sites, and further than chance would put them."""
    sites = [own for scanned in scans for own in scanned.inventory.classes_by_site().values()]
    by_key = [{class_key(name): count for name, count in own.items()} for own in sites]
    keys = {key for own in by_key for key in own}
    counts = np.array([[own.get(key, 0) for key in keys] for own in by_key])
    return bool(are_skewed(counts, counts.sum(axis=0)).any())


def _name_for(path: Path) -> str:
    """A file whose own name says nothing, such as labels.csv, is named after its folder."""
    path = path.resolve()
    given = path.name if path.is_dir() else path.parent.name if path.stem.casefold() in GENERIC_NAMES else path.stem
    plain = unicodedata.normalize("NFKD", given).encode("ascii", "ignore").decode().lower()
    return re.sub(r"[^a-z0-9]+", "-", plain)[:63].strip("-") or "data"
