"""Sets aside the classes that have too few patients for a site's policy."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fedcore.data.manifest import Example, Manifest, Skipped
from fedcore.data.patients import count_patients
from fedcore.data.targets import strata_in

TOO_FEW = "its class has fewer examples in its split than the policy's leastGroup"


def without_groups_below(manifest: Manifest, least: int) -> Manifest:
    """Withholds each class in a split, and skips each concept's folder, that has fewer than `least` patients."""
    examples, withheld = _large_and_small(manifest.examples, least, manifest.task, sorted(manifest.classes()))
    of_concepts, more = _large_and_small(manifest.concept_examples, least, "multiclass", ())
    skipped = [*manifest.skipped, *(Skipped(example.file, TOO_FEW) for example in (*withheld, *more))]
    kept = {"examples": examples, "withheld": withheld, "concept_examples": of_concepts, "skipped": skipped}
    return manifest.model_copy(update=kept)


def patients_by_stratum(examples: Iterable[Example], classes: Sequence[str], task: str) -> dict[str, int]:
    members = defaultdict(list)
    for example in examples:
        for stratum in strata_in(example.label, classes, task):
            members[stratum].append(example)
    return {stratum: count_patients(own) for stratum, own in members.items()}


def _large_and_small(
    examples: list[Example], least: int, task: str, classes: Sequence[str]
) -> tuple[list[Example], list[Example]]:
    """Divides the examples into those that stay and those that are withheld.

    Withholding an example removes it from all of its labels, which can leave another label too small. So this repeats
    until every stratum that is left is large enough.
    """
    small = set[tuple[str, str]]()
    for split in {example.split for example in examples} if least > 1 else ():
        kept = [example for example in examples if example.split == split]
        while rare := {name for name, size in patients_by_stratum(kept, classes, task).items() if size < least}:
            labels = {example.label for example in kept}
            small |= {(split, label) for label in labels if rare.intersection(strata_in(label, classes, task))}
            kept = [example for example in kept if (split, example.label) not in small]
    return (
        [example for example in examples if (example.split, example.label) not in small],
        [example for example in examples if (example.split, example.label) in small],
    )
