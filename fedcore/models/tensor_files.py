"""The metadata of fedcore's safetensors files: JSON under the key `fedcore`, with a digest of it and the tensors.

The digest lies inside the file, so that a model or a dictionary is also checked when it is used outside its folder.
"""

import hashlib
import json
from collections.abc import Mapping

import numpy as np

from fedcore.core.errors import DamagedFileError
from fedcore.core.files import DIGEST, json_digest
from fedcore.core.values import Array, Json

KEY = "fedcore"


def weights_digest(weights: Mapping[str, Array]) -> str:
    """SHA-256 of the tensors' names, types, shapes and values."""
    digest = hashlib.sha256()
    for name, array in sorted(weights.items()):
        digest.update(f"{name}:{array.dtype.str}:{array.shape}:".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def metadata_with_digest(about: Json, arrays: Mapping[str, Array]) -> dict[str, str]:
    """The metadata to save with `arrays`."""
    return {KEY: json.dumps(about | {DIGEST: json_digest([about, weights_digest(arrays)])})}


def checked_metadata(metadata: Mapping[str, str], arrays: Mapping[str, Array], file: object) -> Json:
    """The JSON that was saved with `arrays`, once its digest has been checked. Files of fedcore 0.1.0 have none."""
    about = dict(json.loads(metadata[KEY]))
    if (digest := about.pop(DIGEST, None)) is not None and digest != json_digest([about, weights_digest(arrays)]):
        raise DamagedFileError(file)
    return about
