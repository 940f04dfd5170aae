"""Matches a dataset's classes to the outputs of a classifier that has its own head."""

import re
from difflib import get_close_matches
from functools import cache

from fedcore.core.errors import InputError, suggestion

IMAGENET_WIDTH = 1000


def match_outputs(classes: list[str], width: int, given: dict[str, int]) -> list[int]:
    for name, output in given.items():
        if name not in classes:
            raise InputError(f'spec.model.outputs names "{name}", which is not a class. {suggestion(name, classes)}')
        if output >= width:
            raise InputError(f"spec.model.outputs.{name} is {output}, but the outputs go from 0 to {width - 1}.")
    outputs = [given[name] if name in given else _by_name(name, width) for name in classes]
    for name, output in zip(classes, outputs, strict=True):
        if (first := classes[outputs.index(output)]) != name:
            raise InputError(f'"{first}" and "{name}" both match output {output}. Part them in spec.model.outputs.')
    return outputs


def match_own_outputs(classes: list[str], width: int, given: dict[str, int]) -> list[int]:
    """The outputs of a model trained on these classes: in ImageFolder's order, unless they are named by number."""
    if width == len(classes) and not given:
        return list(map(int if are_numbered(classes) else sorted(classes).index, classes))
    if width != IMAGENET_WIDTH and (unplaced := [name for name in classes if name not in given]):
        raise InputError(
            f"The model has {width} outputs and the data has {len(classes)} classes. Give each class's index in "
            f'spec.model.outputs, which lacks "{unplaced[0]}", or choose the classes with spec.classes.'
        )
    return match_outputs(classes, width, given)


def are_numbered(classes: list[str]) -> bool:
    return set(classes) == set(map(str, range(len(classes))))


def output_name(output: int, width: int) -> str:
    return f"{output} ({_imagenet()[output][1]})" if width == IMAGENET_WIDTH else str(output)


def _by_name(name: str, width: int) -> int:
    labels = [[_plain(word) for word in words] for words in _imagenet()] if width == IMAGENET_WIDTH else []
    found = [output for output, words in enumerate(labels) if _plain(name) in words[:2]]
    found = found or [output for output, words in enumerate(labels) if _plain(name) in words]
    if len(found) == 1:
        return found[0]
    near = get_close_matches(_plain(name), [word for words in labels for word in words[1:]], cutoff=0.7)
    candidates = found or [output for output, words in enumerate(labels) if set(words) & set(near)]
    hint = f" It may be {' or '.join(output_name(output, width) for output in candidates)}." if candidates else ""
    raise InputError(
        f'The class "{name}" matches {"several" if found else "none"} of the pretrained model\'s outputs.{hint} '
        'Give its index in spec.model.outputs, leave it out of spec.classes, or train a new head: add "train: {}", '
        "with no spec.model.weights."
    )


@cache
def _imagenet() -> list[list[str]]:
    """For each output: its WordNet id, its name and its synonyms."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [[synset, *info.label_name_to_description(synset).split(", ")] for synset in info.label_names()]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name).strip().lower()
