"""Finds a network's feature maps by running it once, and takes gradients at one of them."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from fedcore.core.errors import InputError, suggestion
from fedcore.models.networks import Network

FIRST_NORMS = (".norm1", ".ln_1", ".layernorm_before")  # of a block, in timm, torchvision and transformers
ROUNDING = 0.5  # the log of how far a small map's proportions may be from its image's
MIN_VOLUME_CELLS = 4  # along the longest side of a volume's heatmap


def as_map(output: Tensor, shape: Sequence[int] = (1, 1)) -> Tensor:
    """A layer's output as (images, channels, *grid). The proportions of the input's `shape` tell the layouts apart."""

    def misfit(grid: Sequence[int]) -> float:
        return abs(math.log(grid[0] * shape[1] / (grid[1] * shape[0])))

    if output.ndim == 3:  # tokens, of which the first few stand for no place
        tokens, patches = output.shape[1], range(1, min(shape) + 1)
        grids = ((shape[0] // patch, shape[1] // patch) for patch in patches if shape[0] != shape[1])
        height, width = next((grid for grid in grids if math.prod(grid) <= tokens), [math.isqrt(tokens)] * 2)
        return output[:, -height * width :].unflatten(1, (height, width)).permute(0, 3, 1, 2)
    if output.ndim == 4 and misfit(output.shape[1:3]) < min(
        misfit(output.shape[2:]), ROUNDING * (shape[0] != shape[1]) + 1e-9
    ):
        return output.permute(0, 3, 1, 2)
    return output[..., None, None] if output.ndim == 2 else output


def layer_named(network: Network, name: str, field: str) -> nn.Module:
    layers = _layers(network)
    if name not in layers:
        advice = suggestion(name, [other for other in layers if "." in name or "." not in other])
        raise InputError(f'{field}: {network.card.architecture} has no layer "{name}". {advice}')
    return layers[name]


def logits_from(network: Network, layer: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and the layer's output as a leaf of their graph. Only later layers keep activations for backprop."""
    leaves = []

    def cut(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()  # an in-place ReLU may follow

    with layer.register_forward_hook(cut):
        return differentiable(network.requires_grad_(False)(inputs), leaves[-1]), leaves.pop()


def differentiable(logits: Tensor, source: Tensor) -> Tensor:
    """The logits, unless the model has cut them off from a `source` whose gradient is wanted."""
    if source.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
        raise InputError(
            "The model cannot be explained by gradients, as its forward() uses torch.no_grad() or detach(). Remove "
            'that. To keep its backbone as it is, write "freezeBackbone: true" in spec.train.'
        )
    return logits


def feature_maps(network: Network) -> dict[str, int]:
    """The longest side of each layer's feature map, in execution order. A layer that is called twice is left out."""
    outputs: dict[str, object] = {}
    calls, shape = Counter[str](), network.card.imaging.shape

    def note(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        calls[name] += 1
        outputs[name] = output

    with ExitStack() as hooks:
        for name, layer in _layers(network).items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        network.logits(network.card.blank(1))
    once = {name: output for name, output in outputs.items() if isinstance(output, Tensor) and calls[name] == 1}
    grids = {name: as_map(output, shape).shape[2:] for name, output in once.items()}
    is_square = shape == (shape[0],) * 2
    fitting = {
        name: grid for name, grid in grids.items() if len(grid) == len(shape) and not (is_square and grid[0] != grid[1])
    }
    return {name: max(grid) for name, grid in fitting.items() if max(grid) > 1}


def last_feature_map(network: Network) -> str:
    """The default Grad-CAM layer. In a ViT, the last block's first norm, as later tokens miss the class token."""
    layers = _layers(network)
    if "neck.attention" in layers:
        return "neck.attention"
    # Before a neck, timm's pooling and classifier only hand the map on.
    least, maps = MIN_VOLUME_CELLS if network.card.reads_volumes else 2, feature_maps(network)
    names = [name for name, side in maps.items() if side >= least and not name.startswith(("neck.", "global_pool"))]
    if not (names := [name for name in names if not isinstance(layers[name], nn.Identity)]):
        raise InputError(f"{network.card.architecture} has no feature map at this size. Raise spec.model.imageSize.")
    for name in reversed(names):
        if isinstance(layers[name], nn.Conv2d):
            break
        if name.endswith(FIRST_NORMS) and isinstance(layers[name], nn.LayerNorm):
            return name
    return names[-1]


def stage_before_last(network: Network) -> str:
    """The default CAV layer, which a non-linearity still follows. In a ViT, the block three quarters of the way up."""
    maps = {name: side for name, side in feature_maps(network).items() if not name.startswith("neck.")}
    last = last_feature_map(network)
    if larger := [side for side in maps.values() if side > maps.get(last, min(maps.values()))]:
        return min(reversed([name for name in maps if maps[name] == min(larger)]), key=lambda name: name.count("."))
    blocks = [name.rpartition(".")[0] for name in maps if name.endswith(FIRST_NORMS)]
    return blocks[len(blocks) * 3 // 4 - 1] if blocks else last


def _layers(network: Network) -> dict[str, nn.Module]:
    """The network's layers. The backbone's have the names that its library gives them."""
    named = [*network.backbone.named_modules(), *network.neck.named_modules(prefix="neck")]
    return {name: layer for name, layer in named if name not in ("", "neck")}
