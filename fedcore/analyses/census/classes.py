"""What the sites' labels have in common: the run's task, and its classes in their order."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from fedcore.core.errors import InputError, listing, suggestion
from fedcore.data.class_names import spellings, spelt_as
from fedcore.data.targets import Labelling, number_in
from fedcore.spec.dataset import ProblemName
from fedcore.spec.experiment import Spec

NUMBERED = re.compile(r"(\D*)(\d+)(\D*)")


def agree_on_task(held: Mapping[str, Labelling], asked: ProblemName | None) -> ProblemName:
    """The run's task, from each site's kind of labels and the one that the Experiment asks for.

    A site whose examples happen to have one label each reads them as classes, and still fits a multilabel run.
    """
    with_masks = [site for site, labelling in held.items() if labelling == "segmentation"]
    if with_masks and (others := [site for site in held if site not in with_masks]):
        raise InputError(
            f"The data at {listing(with_masks)} has masks alone, and that at {listing(others)} has labels. "
            "Name the same kind of column in every dataset file, or set spec.task."
        )
    if with_masks:
        return "segmentation"
    with_values = [site for site, labelling in held.items() if labelling == "regression"]
    if with_values and (others := [site for site in held if site not in with_values]):
        raise InputError(
            f"The data at {listing(with_values)} has a number to predict, and that at {listing(others)} has classes. "
            "Name the same kind of column in every dataset file, or set spec.task."
        )
    return asked or ("regression" if with_values else "multilabel" if "multilabel" in held.values() else "multiclass")


def agree_on_classes(held: Iterable[Collection[str]], spec: Spec, task: ProblemName) -> list[str]:
    """The run's classes, in order. Each is spelt as in spec.classes, or else as at most sites."""
    used = Counter(name for names in held for name in names)
    found = set(spellings(used, spec.classes or ()).values())
    for name in spec.classes or []:
        if not spelt_as([name], found):
            raise InputError(f'No site has images of "{name}", which spec.classes names. {suggestion(name, found)}')
    names = sorted(found, key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))
    if task == "regression" and len(names) > 1:
        raise InputError(
            f"The sites' numbers to predict have different names: {listing(names)}. If they are the same thing in the "
            f'same units, write classes: {{"{names[1]}": "{names[0]}"}} in that site\'s dataset file.'
        )
    if task == "segmentation" and not names:
        raise InputError("No site has enough patients whose masks outline anything. Add examples.")
    if task not in ("regression", "segmentation") and len(names) < 2:
        raise InputError(
            f'The data has only the class "{listing(found)}". A classifier needs two or more: '
            "give the folder that directly holds the class folders."
        )
    return _from_the_lowest(names, spec.classes) if task == "ordinal" else names


def _from_the_lowest(names: list[str], given: list[str] | None) -> list[str]:
    """Ordinal classes from the lowest up.

    Without a given order, the names must be numbers, or differ only in one, as "grade 1" and "grade 2" do.
    """
    if given:
        return list(dict.fromkeys(spelt_as(given, names).values()))
    if None not in map(number_in, names):
        return sorted(names, key=lambda name: number_in(name) or 0)
    parts = [found for name in names if (found := NUMBERED.fullmatch(name))]
    if len(parts) == len(names) and len({(found[1], found[3]) for found in parts}) == 1:
        return [found[0] for found in sorted(parts, key=lambda found: int(found[2]))]
    raise InputError(
        f"spec.task is ordinal, and the names {listing(names, 10)} do not give their order. "
        "List them in spec.classes, from the lowest to the highest."
    )
