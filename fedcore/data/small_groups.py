"""Sets aside the classes that have too few patients for a site's policy."""

from collections import defaultdict

from fedcore.data.manifest import Example, Manifest, Skipped
from fedcore.data.patients import count_patients

TOO_FEW = "its class has fewer examples in its split than the policy's leastGroup"


def without_groups_below(manifest: Manifest, least: int) -> Manifest:
    """Withholds each class in a split, and skips each concept's folder, that has fewer than `least` patients."""
    examples, withheld = _large_and_small(manifest.examples, least)
    of_concepts, more = _large_and_small(manifest.concept_examples, least)
    skipped = [*manifest.skipped, *(Skipped(example.file, TOO_FEW) for example in (*withheld, *more))]
    kept = {"examples": examples, "withheld": withheld, "concept_examples": of_concepts, "skipped": skipped}
    return manifest.model_copy(update=kept)


def _large_and_small(examples: list[Example], least: int) -> tuple[list[Example], list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.label, example.split].append(example)
    small = {key for key, group in groups.items() if count_patients(group) < least}
    return [e for e in examples if (e.label, e.split) not in small], [
        e for e in examples if (e.label, e.split) in small
    ]
