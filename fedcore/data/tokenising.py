"""How a text of any length becomes a model's row of tokens."""

from functools import lru_cache

import numpy as np
from pydantic import Field
from tokenizers import Tokenizer

from fedcore.values import Value

NO_TOKEN = -1


class Tokenising(Value):
    tokenizer: str  # the model's tokenizer.json, so that neither a site nor a run folder needs a download
    most_tokens: int = Field(ge=1, le=2**16)

    def __call__(self, text: str) -> np.ndarray:
        """(most_tokens,): the start of the text, and NO_TOKEN after its end."""
        tokens = _tokenizer(self.tokenizer, self.most_tokens).encode(text).ids
        return np.pad(np.array(tokens, np.int32), (0, self.most_tokens - len(tokens)), constant_values=NO_TOKEN)


@lru_cache(maxsize=2)
def _tokenizer(definition: str, most_tokens: int) -> Tokenizer:
    tokenizer = Tokenizer.from_str(definition)
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens)
    return tokenizer
