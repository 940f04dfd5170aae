"""Splits a site's examples anew for each fold of a cross-validation.

A patient's fold follows from a hash of their name, so each is tested exactly once, and in the same fold at any site.
"""

from fedcore.bus.messages import Fold
from fedcore.data.manifest import Manifest, Split, uniform
from fedcore.data.small_groups import TOO_FEW, without_groups_below
from fedcore.data.splits import SHARES


def in_fold(manifest: Manifest, fold: Fold, least: int) -> Manifest:
    """The manifest for one fold: its patients are the test set, and the others train and validate.

    Classes with fewer than `least` patients in a split are withheld according to the new splits.
    """

    def split_of(unit: str) -> Split:
        if int(fold.of * uniform(unit, "fold")) + 1 == fold.number:
            return "test"
        return "val" if uniform(unit, f"validation in fold {fold.number}") < SHARES["val"] else "train"

    examples = sorted([*manifest.examples, *manifest.withheld], key=lambda example: (example.digest, example.label))
    changes = {
        "examples": [example._replace(split=split_of(example.unit)) for example in examples],
        "skipped": [skipped for skipped in manifest.skipped if skipped.reason != TOO_FEW],
    }
    return without_groups_below(manifest.model_copy(update=changes), least)
