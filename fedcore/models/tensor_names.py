"""Gives a checkpoint's tensors the names that its network has, and explains those that still do not fit."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from fedcore.core.errors import InputError, listing
from fedcore.models.classifier import Weights
from fedcore.spec.model import ModelSpec

Shapes = Mapping[str, tuple[int, ...]]
COUNTER = "num_batches_tracked"  # it changes no logit, and other frameworks' averaging spoils it
# What DataParallel, torch.compile, Opacus, FSDP and activation checkpointing put into a name, at any depth.
WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.([12])")  # "norm.1" for "norm1"
# No logit depends on Inception's auxiliary heads, AveragedModel's counter or what the profiler thop leaves behind.
UNUSED = re.compile(r"(^|\.)((AuxLogits|aux[12])\..*|n_averaged|total_ops|total_params)$")


def usual_name(name: str) -> str:
    return OLD_DENSENET.sub(r"\1\2", WRAPPERS.sub("", name))


def renamed(weights: Weights, expected: Collection[str], spec: ModelSpec) -> Weights:
    """Strips the names of their wrappers and of the prefix of the module that held the network, such as Lightning's."""
    weights = _with_pruning_applied(weights, expected)
    own = {usual_name(name): name for name in expected}
    given = {usual_name(name): array for name, array in weights.items()}
    if len(given) < len(weights) or len(own) < len(expected):  # a module that is called "module" is no wrapper here
        own, given = {name: name for name in expected}, weights
    found = Counter(prefix for name in given for prefix in _prefixes(name) if name.removeprefix(prefix) in own)
    prefix = max(found, key=found.__getitem__, default="")
    needed = {name: a for name, a in given.items() if name.removeprefix(prefix) in own or not UNUSED.search(name)}
    outside = [name for name in needed if not name.startswith(prefix)]
    if outside and 2 * found[prefix] > len(own):
        key = ".".join(filter(None, [spec.weights_key, prefix.removesuffix(".")]))
        raise InputError(
            f'{spec.weights} holds {spec.name} under "{prefix}", and also {listing(outside, 3)}. If those are no part '
            f'of its prediction, as with a loss or a second copy (EMA), write "weightsKey: {key}" in spec.model, or '
            "name the other copy there. Otherwise offer the whole network as a plugin."
        )
    return {own.get(short := name.removeprefix(prefix), short): array for name, array in needed.items()}


def are_unnamed(weights: Weights) -> bool:
    return set(weights) == {f"arr_{index}" for index in range(len(weights))}


def named_in_order(weights: Weights, orders: Sequence[Sequence[str]], spec: ModelSpec) -> Weights:
    """Names the arrays of numpy.savez(FILE, *arrays) by the first of the `orders` that is as long as they are."""
    for order in orders:
        for names in (order, [name for name in order if not name.endswith(COUNTER)]):
            if len(names) == len(weights):
                return {name: weights[f"arr_{index}"] for index, name in enumerate(names)}
    raise InputError(
        f"{spec.weights} holds {len(weights)} unnamed arrays, and the state dict of {spec.name} has {len(orders[0])}. "
        "Check spec.model.name and head. Save all of model.state_dict().values(), as model.parameters() leaves out "
        "BatchNorm's statistics."
    )


class Misfit(NamedTuple):
    """How a checkpoint's tensors differ from a network's."""

    missing: list[str]
    unexpected: list[str]
    mismatched: list[tuple[str, tuple[int, ...], tuple[int, ...]]]  # a name, its shape in the file, and in the network

    @classmethod
    def between(cls, given: Shapes, expected: Shapes) -> Self:
        given, expected = ({k: v for k, v in one.items() if not k.endswith(COUNTER)} for one in (given, expected))
        return cls(
            missing=[name for name in expected if name not in given],
            unexpected=[name for name in given if name not in expected],
            mismatched=[(name, given[name], own) for name, own in expected.items() if given.get(name, own) != own],
        )

    def refuse(self, spec: ModelSpec, classifier: str) -> None:
        """Raises if there is any difference. `classifier` is the name of the network's last linear layer."""
        faults = [f"it lacks {listing(self.missing, 3)}"] * bool(self.missing)
        faults += [f"it also has {listing(self.unexpected, 3)}"] * bool(self.unexpected)
        faults += [f"its {name} is {given}, not {own}" for name, given, own in self.mismatched[:1]]
        if faults:
            advice = self._advice(head=classifier.partition(".")[0])
            raise InputError(f"{spec.weights} does not fit {spec.name}: {'; '.join(faults)}. {advice}")

    def _advice(self, head: str) -> str:
        reshaped = [name for name, _, _ in self.mismatched]
        others = self.unexpected + reshaped
        if any("lora_" in name for name in self.unexpected):
            return "It holds LoRA adapters. Merge them first, as peft's merge_and_unload does."
        if all(name.startswith(head) for name in self.missing + others):
            if not others:
                return "It is a backbone with no classifier. Give a checkpoint that has its head."
            return "List its head's layers in spec.model.head, such as [linear, relu, dropout, linear]."
        if not others and all(".running_" in name for name in self.missing):
            return (
                "It has no BatchNorm statistics. Save model.state_dict(), and not only the parameters. If its "
                "BatchNorm became GroupNorm, as Opacus makes it, offer that network as a plugin."
            )
        if not (self.missing or self.unexpected):
            if all(re.search("pos_?emb|position", name) for name in reshaped):
                return "It was trained at another size. Give that in spec.model.imageSize."
            if len(reshaped) == 1 and self.mismatched[0][1][1:2] == (1,):
                return 'It takes grey images. Write "channels: 1", with its mean and std, in spec.model.preprocessing.'
        return "Check spec.model.name (timm:NAME and torchvision:NAME differ), imageSize and preprocessing.channels."


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: end + 1] for end, char in enumerate(name) if char == ".")]


def _with_pruning_applied(weights: Weights, expected: Collection[str]) -> Weights:
    """torch.nn.utils.prune keeps a weight as NAME_orig and NAME_mask, and uses their product."""
    weights = dict(weights)
    for mask in [name for name in weights if name.endswith("_mask") and name not in expected]:
        name = mask.removesuffix("_mask")
        if f"{name}_orig" in weights and weights[f"{name}_orig"].shape == weights[mask].shape:
            weights[name] = weights.pop(f"{name}_orig") * weights.pop(mask)
    return weights
