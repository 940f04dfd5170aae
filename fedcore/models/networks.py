"""A classifier as a torch network: a backbone, a neck in some, and a head."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.models import blocks
from fedcore.models.backbones import backbone_of, last_linear
from fedcore.models.classifier import Card, Classifier, Weights
from fedcore.models.compute import best_device
from fedcore.spec.classifiers import BUILT_IN, architecture_of

PIXELS_PER_BATCH = 16 * 224**2
RESNET_STRIDE = 32


class Network(nn.Module):
    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self.backbone, features = backbone_of(card)
        self.neck: nn.Module = nn.Identity()
        if (neck := architecture_of(card.architecture).neck) == "attention":
            self.neck = blocks.attention_neck(features)
        elif neck == "transformer":
            self.neck = blocks.TokenEncoder(features, cells=math.ceil(card.framing.size / RESNET_STRIDE) ** 2)
            features = blocks.TOKEN_WIDTH
        self.head = blocks.dense_head(features, card.width) if card.head == "dense" else nn.Identity()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.after_backbone(self.backbone(inputs))

    def after_backbone(self, features: Tensor) -> Tensor:
        logits = self.head(self.neck(features))
        return nn.functional.pad(logits, (1, 0)) if self.card.width == 1 else logits  # σ(z) is softmax(0, z)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def head_name(self) -> str:
        if self.card.head == "dense":
            return "head"
        return f"backbone.{self.card.own_head.at if self.card.own_head else last_linear(self.backbone, self.card)}"

    def pixels(self, framed: np.ndarray) -> Tensor:
        """(images, size, size, 3) bytes as (images, 3, size, size) from 0 to 1, laid out channels-last."""
        return (torch.tensor(framed, device=self.device).float() / 255).permute(0, 3, 1, 2)

    def normalised(self, pixels: Tensor) -> Tensor:
        mean, std = (pixels.new_tensor(numbers)[:, None, None] for numbers in (self.card.mean, self.card.std))
        inputs = (pixels[:, : len(mean)] - mean) / std
        # A plugin may call view(), which fails on channels-last.
        return inputs.contiguous() if self.card.is_plugin else inputs.contiguous(memory_format=torch.channels_last)

    def inputs(self, framed: np.ndarray) -> Tensor:
        return self.normalised(self.pixels(framed))

    @property
    def batch_size(self) -> int:
        """For inference, so that its memory does not depend on the image size."""
        return min(256, max(1, PIXELS_PER_BATCH // self.card.framing.size**2))

    def batches(self, framed: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(framed), self.batch_size):
            yield self.inputs(framed[start : start + self.batch_size])

    @torch.inference_mode()
    def logits(self, framed: np.ndarray) -> np.ndarray:
        """(images, size, size, 3) bytes to (images, outputs)."""
        rows = [self(batch).double().cpu().numpy() for batch in self.batches(framed)]
        return np.concatenate([np.empty((0, self.card.logits)), *rows])

    def weights(self) -> Weights:
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in self.state_dict().items()}


def network_of(classifier: Classifier) -> Network:
    """Ready to evaluate, on the best device."""
    card, state = classifier.card, {name: torch.tensor(array) for name, array in classifier.weights.items()}
    # The random start would be thrown away. But other models may tie weights, or have buffers that are not stored.
    is_built_in = card.architecture in BUILT_IN
    with torch.device("meta" if is_built_in else "cpu"):
        network = Network(card)
    network.load_state_dict(state, assign=is_built_in)
    layout = torch.preserve_format if card.is_plugin else torch.channels_last
    return network.to(best_device(), memory_format=layout).eval()  # type: ignore[call-overload]
