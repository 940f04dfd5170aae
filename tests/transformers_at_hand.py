"""Tiny transformers with random weights, saved as the hub would serve them."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", "the", "a", "cat", "dog", "purrs", "barks", "naps", "runs"]
BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
OF_TEXTS = {
    "bert": BERT,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 32},
    "roberta": BERT | {"pad_token_id": 0},
    "xlm-roberta": BERT | {"pad_token_id": 0},
    "albert": BERT | {"embedding_size": 8},
    "electra": BERT | {"embedding_size": 8},
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
}
OF_IMAGES = {
    "vit": BERT | {"image_size": 32, "patch_size": 8},
    "dinov2": BERT | {"image_size": 32, "patch_size": 8},
    "dinov2_with_registers": BERT | {"image_size": 32, "patch_size": 8},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
    "resnet": STAGES | {"embedding_size": 8},
    "convnext": STAGES | {"num_stages": 2},
}


def saved(kind, folder, monkeypatch):
    """The model, which fedcore then finds as hf:ours/KIND."""
    monkeypatch.setenv("FEDCORE_MODELS", str(folder))
    torch.manual_seed(0)
    path, labels = folder / "ours" / kind, {"id2label": {0: "DOG", 1: "CAT"}, "initializer_range": 0.3}
    if kind in OF_IMAGES:
        config = transformers.AutoConfig.for_model(kind, **OF_IMAGES[kind], **labels)
        (model := transformers.AutoModelForImageClassification.from_config(config)).save_pretrained(path)
        transformers.ViTImageProcessorPil(size=32).save_pretrained(path)
        return model.eval()
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(WORDS), **OF_TEXTS[kind], **labels)
    (model := transformers.AutoModelForSequenceClassification.from_config(config)).save_pretrained(path)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(path / "tokenizer.json"))
    return model.eval()
