"""Counts and samples examples by patient, for a policy's `leastGroup`. With no known patient, an image counts as one.

Samples are made of whole blocks, which depend on the data alone. So two samples of different sizes never differ by
fewer patients than the policy allows, and subtracting their sums isolates nobody.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcore.data.manifest import Example


def patient_numbers(examples: Iterable["Example"]) -> list[int]:
    """A number for each example's patient. Copies of one file count as one patient, whatever names they carry."""
    by_name, by_content = dict[str, int](), dict[str, int]()
    return [by_content.setdefault(e.digest, by_name.setdefault(e.unit, len(by_name))) for e in examples]


def count_patients(examples: Iterable["Example"]) -> int:
    return len(set(patient_numbers(examples)))


def examples_sure_to_span(examples: Iterable["Example"], patients: int) -> int:
    """The smallest n for which any n of the `examples` come from at least so many `patients`."""
    largest = Counter(patient_numbers(examples)).most_common(patients - 1)
    return max(patients, 1 + sum(size for _, size in largest))


def blocks(examples: Sequence["Example"], patients: int, ends: Iterable[int] = ()) -> list[range]:
    """Consecutive ranges of the `examples`, each with at least `patients` patients. A remainder joins the last range.

    A range also extends to the next of the ascending `ends`, if there is one.
    """
    found = list(_full_blocks(patient_numbers(examples), patients, iter(ends)))
    return [*found[:-1], range(found[-1].start, len(examples))] if found else []


def sample(examples: Sequence["Example"], size: int, patients: int) -> list["Example"]:
    """The first whole blocks that fit in `size`, and at least one. It is empty if there are too few `patients`."""
    if patients == 1:
        return list(examples[: max(size, 1)])
    stops = [block.stop for block in blocks(examples, patients)]
    return list(examples[: max((stop for stop in stops if stop <= max(size, stops[0])), default=0)])


def _full_blocks(numbers: list[int], patients: int, ends: Iterator[int]) -> Iterator[range]:
    start, end, seen = 0, next(ends, 0), set()
    for stop, number in enumerate(numbers, 1):
        seen.add(number)
        if len(seen) >= patients and stop >= min(end, len(numbers)):
            yield range(start, stop)
            start, end, seen = stop, next((later for later in ends if later > stop), 0), set()
