"""A model as a torch network: a backbone, an optional neck, and a head or a U-Net's decoder."""

import math
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from fedcore.data.preprocessing import NO_TOKEN, Tokenize
from fedcore.models import acs, blocks, lora, unet
from fedcore.models.backbones import backbone_of, last_linear
from fedcore.models.classifier import Classifier, ModelConfig, Weights
from fedcore.models.devices import best_device, copied_to, mixed_type
from fedcore.spec.model import BUILT_IN, architecture_of

PIXELS_PER_BATCH, TOKENS_PER_BATCH = 16 * 224**2, 2048
RESNET_STRIDE = 32


class Network(nn.Module):
    def __init__(self, card: ModelConfig) -> None:
        super().__init__()
        self.card = card
        self.backbone, features = backbone_of(card)
        self.neck: nn.Module = nn.Identity()
        if (neck := architecture_of(card.architecture).neck) == "attention":
            self.neck = blocks.attention_neck(features)
        elif neck == "transformer":
            self.neck = blocks.TokenEncoder(
                features, cells=math.prod(math.ceil(side / RESNET_STRIDE) for side in card.imaging.shape)
            )
            features = blocks.TOKEN_WIDTH
        self.head = blocks.dense_head(features, card.width) if card.head == "dense" else nn.Identity()
        if card.head == "decoder":
            self.neck = nn.Identity()
            self.head = unet.Decoder([len(card.mean), *unet.channels_of(self.backbone, card.architecture)], card.width)
        if card.reads_volumes and not card.is_plugin:
            acs.lift(self)
        if card.adapters:
            lora.attach(self, card.adapters)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.card.head == "decoder":
            return self.head(unet.feature_maps(self.backbone, inputs))
        return self.after_backbone(self.backbone(inputs))

    def after_backbone(self, features: Tensor) -> Tensor:
        logits = self.head(self.neck(features))
        if (scale := self.card.value_scale) and scale.is_in_the_weights:
            return scale.standard(logits.float())
        if self.card.width < self.card.logits:  # σ(z) = softmax(0, z)
            return torch.cat([torch.zeros_like(logits), logits], dim=1)
        return logits

    def of_classes(self, logits: Tensor) -> Tensor:
        """The logits of the run's classes. A segmenter's begin with the background's."""
        are_all = self.card.segments or self.card.outputs == list(range(logits.shape[1]))
        return logits if are_all else logits[:, self.card.outputs]  # a GPU is waited for to copy the indices

    def set_to_train(self, trained: Collection[str], with_batch_norm: bool) -> list[Tensor]:
        """Returns the `trained` parameters. What is frozen stays in evaluation mode, as does BatchNorm unless asked."""
        names = set(trained)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name in names)
        for module in self.modules():  # from the top down, so a dropout follows the block that it is in
            if parameters := list(module.parameters()):
                is_frozen = not with_batch_norm and isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)
                module.train(any(parameter.requires_grad for parameter in parameters) and not is_frozen)
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def head_name(self) -> str:
        if self.card.head != "original":
            return "head"
        return f"backbone.{self.card.own_head.at if self.card.own_head else last_linear(self.backbone, self.card)}"

    def pixels(self, images: np.ndarray) -> Tensor:
        """(images, *shape, channels) from 0 to 255 as (images, channels, *shape) from 0 to 1, laid out as it was."""
        return (copied_to(self.device, images).float() / 255).movedim(-1, 1)

    def normalised(self, pixels: Tensor) -> Tensor:
        by_channel = (-1, *[1] * (pixels.ndim - 2))
        mean, std = copied_to(pixels.device, [self.card.mean, self.card.std], pixels.dtype).view(2, *by_channel)
        inputs = (pixels[:, : len(mean)] - mean) / std
        if self.card.is_plugin:  # it may call view(), which fails on channels-last
            return inputs.contiguous()
        return inputs.contiguous(memory_format=torch.channels_last if inputs.ndim == 4 else torch.channels_last_3d)

    def inputs(self, prepared: np.ndarray) -> Tensor:
        if self.card.reads_texts:
            longest = max(1, (prepared != NO_TOKEN).sum(axis=1).max())
            return copied_to(self.device, prepared[:, :longest], torch.int64)
        return self.normalised(self.pixels(prepared))

    @property
    def batch_size(self) -> int:
        """The batch size for inference, chosen so that memory does not depend on the image size."""
        if isinstance(preparation := self.card.preparation, Tokenize):
            return max(1, TOKENS_PER_BATCH // preparation.most_tokens)
        return min(256, max(1, PIXELS_PER_BATCH // math.prod(preparation.shape)))

    def batches(self, prepared: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(prepared), self.batch_size):
            yield self.inputs(prepared[start : start + self.batch_size])

    @torch.inference_mode()
    def logits(self, prepared: np.ndarray) -> np.ndarray:
        """Maps preprocessed inputs to logits of shape (inputs, outputs). A segmenter's have the inputs' axes too."""
        rows = [self(batch) for batch in self.batches(prepared)]
        return torch.cat(rows).cpu().double().numpy() if rows else np.empty((0, self.card.logits))

    def rough_logits(self, prepared: np.ndarray) -> np.ndarray:
        """`logits` in mixed precision, which takes about half the time where the device has it."""
        with self.mixed_precision():
            return self.logits(prepared)

    def mixed_precision(self) -> torch.autocast:
        """Only bfloat16, as float16 would need scaled gradients.

        A plug-in may not be written for it, and on a CPU it gives small 3-D maps wrong gradients.
        """
        is_sound = mixed_type(self.device) == torch.bfloat16 and not (self.card.is_plugin or self.card.reads_volumes)
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_sound, cache_enabled=False)

    def weights(self) -> Weights:
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in self.state_dict().items()}


class Tap:
    """Runs a network, and reads what one of its linear layers is given."""

    def __init__(self, network: Network, layer: str) -> None:
        self._network, self._layer = network, network.get_submodule(layer)

    def __call__(self, prepared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The layer's inputs as (inputs, features), averaged over any positions, and the network's logits."""
        read = []
        with self._layer.register_forward_pre_hook(lambda _, given: read.append(given[0].cpu().numpy())):
            logits = self._network.logits(prepared)
        return np.concatenate([batch.reshape(len(batch), -1, batch.shape[-1]).mean(axis=1) for batch in read]), logits


def network_of(classifier: Classifier) -> Network:
    """Builds the network in evaluation mode, on the best device."""
    card, state = classifier.card, {name: torch.tensor(array) for name, array in classifier.weights.items()}
    # The random start would be thrown away. But other models may tie weights, or have buffers that are not stored.
    is_built_in = card.architecture in BUILT_IN
    with torch.device("meta" if is_built_in else "cpu"), _without_a_random_start(card):
        network = Network(card)
    network.load_state_dict(state, assign=is_built_in)
    layout = torch.preserve_format if card.is_plugin else torch.channels_last
    return network.to(best_device(), memory_format=layout).eval()  # type: ignore[call-overload]


def _without_a_random_start(card: ModelConfig) -> AbstractContextManager[object]:
    if not card.architecture.startswith("hf:"):
        return nullcontext()
    from transformers.initialization import no_init_weights

    return no_init_weights()
