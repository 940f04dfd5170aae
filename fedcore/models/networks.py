"""The torch networks behind the classifiers' names."""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.models.classifier import Card, Classifier, Weights
from fedcore.models.compute import best_device
from fedcore.models.pretrained import normalised

HEAD_WIDTH, HEAD_DROPOUT = 256, 0.3
PIXELS_PER_BATCH = 16 * 224**2


class Network(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self.backbone, features = _backbone(card)
        self.head = _dense_head(features, card.width) if card.head == "dense" else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.backbone(inputs))

    def inputs(self, framed: np.ndarray) -> Tensor:
        return normalised(framed, self.card.mean, self.card.std, next(self.parameters()).device)

    def batches(self, framed: np.ndarray) -> Iterator[Tensor]:
        """Inputs in batches whose memory does not depend on the image size."""
        size = min(256, max(1, PIXELS_PER_BATCH // self.card.framing.size**2))
        for start in range(0, len(framed), size):
            yield self.inputs(framed[start : start + size])

    @torch.inference_mode()
    def logits(self, framed: np.ndarray) -> np.ndarray:
        """(images, size, size, 3) bytes to (images, outputs)."""
        rows = [self(batch).double().cpu().numpy() for batch in self.batches(framed)]
        return np.concatenate([np.empty((0, self.card.width)), *rows])

    def weights(self) -> Weights:
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in self.state_dict().items()}


def network_of(classifier: Classifier) -> Network:
    """Ready to evaluate, on the best device."""
    with torch.device("meta"):  # the random start would be thrown away
        network = Network(classifier.card)
    network.load_state_dict({name: torch.tensor(array) for name, array in classifier.weights.items()}, assign=True)
    return network.to(best_device(), memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


def _backbone(card: Card) -> tuple[nn.Module, int]:
    """It ends in global average pooling, and after that in the original head if the card keeps it."""
    if card.architecture == "small_cnn":
        blocks = {"block1": _block(3, 16), "block2": _block(16, 32), "block3": _block(32, 64)}
        return nn.Sequential(OrderedDict(**blocks, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())), 64
    import timm

    backbone = timm.create_model(card.architecture, num_classes=card.width if card.head == "original" else 0)
    return backbone, backbone.num_features


def _block(inputs: int, outputs: int) -> nn.Sequential:
    def layer(channels: int, stride: int) -> list[nn.Module]:
        return [nn.Conv2d(channels, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*layer(inputs, stride=2), *layer(outputs, stride=1))


def _dense_head(features: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(features, HEAD_WIDTH), nn.ReLU(), nn.Dropout(HEAD_DROPOUT), nn.Linear(HEAD_WIDTH, outputs)
    )
