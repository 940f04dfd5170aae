"""`hf:` models: sequence and image classifiers, built by transformers from the config in a ModelConfig.

That config comes from another party, and some configs make transformers fetch code or other models. So only the model
types listed here are built, from the settings that their own class has.
"""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from fedcore.core.errors import InputError, listing
from fedcore.data.preprocessing import NO_TOKEN, Tokenize
from fedcore.models.classifier import ModelConfig, Weights
from fedcore.models.download import PROCESSOR, json_in, model_folder
from fedcore.models.image_processors import processor_recipe
from fedcore.models.image_recipe import ImageRecipe
from fedcore.models.tensor_names import Misfit
from fedcore.spec.model import ModelSpec

FOR_TEXTS = ("bert", "distilbert", "roberta", "xlm-roberta", "albert", "electra", "gpt2")
FOR_IMAGES = ("vit", "swin", "dinov2", "dinov2_with_registers", "resnet", "convnext")
AT_ANY_SIZE = ("dinov2", "dinov2_with_registers")  # they resample their position embeddings to each image
NOT_OF_THE_NETWORK = ("architectures", "id2label", "label2id", "dtype", "transformers_version", "return_dict")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None
    settings: dict[str, Any]
    width: int  # of its own head
    labels: dict[str, int]  # those that name one output

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        name = spec.name.removeprefix("hf:")
        given = json_in(model_folder(name, ["config.json"], revision=spec.revision) / "config.json")
        names = {int(output): label for output, label in (given.get("id2label") or {}).items()}
        uses = Counter(names.values())
        labels = {label: output for output, label in names.items() if uses[label] == 1}
        width = max(names) + 1 if names else given.get("num_labels", 2)
        return cls(name, spec.revision, _safe_settings(given, spec.name), width, labels)

    def folder(self, *files: str) -> Path:
        """The folder that holds its config and these files."""
        return model_folder(self.name, ["config.json", *files], revision=self.revision)

    @property
    def reads_texts(self) -> bool:
        return self.settings["model_type"] in FOR_TEXTS

    def settings_at(self, size: int) -> dict[str, Any]:
        """Its settings for weights that were trained at this image size."""
        is_sized = "image_size" in self.settings and self.settings["model_type"] not in AT_ANY_SIZE
        return self.settings | ({"image_size": size} if is_sized else {})

    def tokenising(self, most_tokens: int) -> Tokenize:
        longest = _config(self.settings).max_position_embeddings - 2 * ("roberta" in self.settings["model_type"])
        if most_tokens > longest:
            raise InputError(f"spec.model.maxTokens is {most_tokens}, and hf:{self.name} takes {longest}. Lower it.")
        return Tokenize(tokenizer=self._tokenizer(), most_tokens=most_tokens)

    def image_recipe(self) -> ImageRecipe:
        recipe = processor_recipe(self.folder(PROCESSOR))
        return recipe._replace(is_size_fixed=self.settings["model_type"] in ("vit", "swin"))

    def load_into(self, backbone: nn.Module, with_its_head: bool) -> None:
        """Loads the pretrained weights through transformers, which knows their legacy names."""
        kind: Any = type(backbone)
        loaded, found = kind.from_pretrained(
            self.folder("model.safetensors"),
            config=_config(self.settings, self.width),
            use_safetensors=True,
            output_loading_info=True,
        )
        absent = sorted(name for name in found["missing_keys"] if name in backbone.state_dict())
        if absent := [name for name in absent if with_its_head or "pooler" not in name]:
            advice = 'It has no trained head: add "train: {}" to the spec.' if with_its_head else "Replace the file."
            raise InputError(f"The weights of hf:{self.name} lack {listing(absent, 2)}. {advice}")
        backbone.load_state_dict(loaded.state_dict(), strict=False)

    def _tokenizer(self) -> str:
        """The tokenizer as JSON. Older models come with a vocabulary in place of tokenizer.json."""
        try:
            return json.dumps(json_in(self.folder("tokenizer.json") / "tokenizer.json"))
        except InputError as absent:
            is_bpe = self.settings["model_type"] in ("gpt2", "roberta")
            files = ["tokenizer_config.json", *(["vocab.json", "merges.txt"] if is_bpe else ["vocab.txt"])]
            try:
                folder = self.folder(*files)
            except InputError:
                raise absent from None
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer.to_str()


def backbone_for(card: ModelConfig) -> tuple[nn.Module, int | None]:
    """A module on plain tensors, and the width of a text's features, or None if it ends in its own head."""
    config = _config(_safe_settings(json.loads(card.config or "{}"), card.architecture), card.width)
    if config.model_type in FOR_IMAGES:
        model = transformers.AutoModelForImageClassification.from_config(config)
        model.register_forward_hook(lambda _model, _inputs, output: output.logits)
        return model, None
    has_head = card.head == "original"
    kind = transformers.AutoModelForSequenceClassification if has_head else transformers.AutoModel
    model = kind.from_config(config)

    def with_a_mask(_model: nn.Module, inputs: tuple[Tensor], _named: object) -> tuple[tuple[()], dict[str, Tensor]]:
        is_token = inputs[0] != NO_TOKEN
        return (), {"input_ids": inputs[0].where(is_token, config.pad_token_id), "attention_mask": is_token.long()}

    def mean_of_tokens(_model: nn.Module, _inputs: object, named: dict[str, Tensor], output: Any) -> Tensor:
        mask = named["attention_mask"][..., None]
        return output.logits if has_head else (output.last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)

    model.register_forward_pre_hook(with_a_mask, with_kwargs=True)
    model.register_forward_hook(mean_of_tokens, with_kwargs=True)
    return model, None if has_head else config.hidden_size


def in_todays_names(weights: Weights, model: Any) -> tuple[Weights, Misfit]:
    """A checkpoint as `model` names its tensors. `save_pretrained` writes the names of older versions."""
    loaded, found = type(model).from_pretrained(
        None,
        config=model.config,
        state_dict={name: torch.tensor(array) for name, array in weights.items()},
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = sorted((name, tuple(given), tuple(own)) for name, given, own in found["mismatched_keys"])
    misfit = Misfit(sorted(found["missing_keys"]), sorted(found["unexpected_keys"]), mismatched)
    return {name: tensor.numpy() for name, tensor in loaded.state_dict().items()}, misfit


def _safe_settings(given: dict[str, Any], name: str) -> dict[str, Any]:
    if (kind := given.get("model_type")) not in FOR_TEXTS + FOR_IMAGES:
        raise InputError(
            f'{name} is of the kind "{kind!s:.40}". fedcore builds {", ".join(FOR_TEXTS + FOR_IMAGES)}. '
            "Offer any other image model as a plugin."
        )
    known = transformers.AutoConfig.for_model(kind).to_dict().keys() - NOT_OF_THE_NETWORK
    return {key: value for key, value in given.items() if key in known and not key.startswith("_")}


def _config(settings: dict[str, Any], width: int = 2) -> Any:
    config = transformers.AutoConfig.for_model(**settings, num_labels=width)
    if config.model_type == "gpt2":  # it has no token for padding, and its head looks at the last that is not one
        config.pad_token_id, config.use_cache = config.pad_token_id or config.eos_token_id, False
    return config
