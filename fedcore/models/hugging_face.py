"""`hf:` models: sequence and image classifiers, built by transformers from the config in a ModelConfig.

That config comes from another party, and some configs make transformers fetch code or other models. So only the model
types listed here are built, from the settings that their own class has.
"""

import json
from dataclasses import dataclass
from typing import Any, Self

import transformers
from torch import Tensor, nn

from fedcore.core.errors import InputError, listing
from fedcore.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, NO_TOKEN, Tokenize
from fedcore.models.classifier import ModelConfig
from fedcore.models.download import model_folder
from fedcore.models.image_recipe import ImageRecipe

FOR_TEXTS = ("bert", "distilbert", "roberta", "xlm-roberta", "albert", "electra", "gpt2")
FOR_IMAGES = ("vit", "swin", "dinov2", "resnet", "convnext")
NOT_OF_THE_NETWORK = ("architectures", "id2label", "label2id", "dtype", "transformers_version", "return_dict")

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class HubModel:
    name: str
    settings: dict[str, Any]
    labels: dict[str, int]  # of its own head

    @classmethod
    def named(cls, name: str) -> Self:
        given = _json(name, "config.json")
        labels = {label: int(output) for output, label in given.get("id2label", {}).items()}
        return cls(name, _safe_settings(given, f"hf:{name}"), labels)

    @property
    def reads_texts(self) -> bool:
        return self.settings["model_type"] in FOR_TEXTS

    @property
    def width(self) -> int:
        return max(self.labels.values(), default=1) + 1

    def tokenising(self, most_tokens: int) -> Tokenize:
        longest = _config(self.settings).max_position_embeddings - 2 * ("roberta" in self.settings["model_type"])
        if most_tokens > longest:
            raise InputError(f"spec.model.maxTokens is {most_tokens}, and hf:{self.name} takes {longest}. Lower it.")
        return Tokenize(tokenizer=self._tokenizer(), most_tokens=most_tokens)

    def image_recipe(self) -> ImageRecipe:
        recipe = _json(self.name, "preprocessor_config.json")
        crop, size = recipe.get("crop_pct"), recipe.get("size")
        if recipe.get("do_center_crop") and isinstance(size, dict) and "shortest_edge" in size:
            crop = recipe["crop_size"]["height"] / size["shortest_edge"]
        mean, std = recipe.get("image_mean", IMAGENET_MEAN), recipe.get("image_std", IMAGENET_STD)
        return ImageRecipe(mean, std, crop, "bicubic" if recipe.get("resample") == 3 else "bilinear")

    def load_into(self, backbone: nn.Module, with_its_head: bool) -> None:
        """Loads the pretrained weights through transformers, which knows their legacy names."""
        kind: Any = type(backbone)
        loaded, found = kind.from_pretrained(
            model_folder(self.name),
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
            return json.dumps(_json(self.name, "tokenizer.json"))
        except InputError as absent:
            is_bpe = self.settings["model_type"] in ("gpt2", "roberta")
            files = ["tokenizer_config.json", *(["vocab.json", "merges.txt"] if is_bpe else ["vocab.txt"])]
            try:
                folder = model_folder(self.name, files)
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


def _json(model: str, file: str) -> dict[str, Any]:
    path = model_folder(model, [file]) / file
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not a JSON object. Replace the file.") from None
