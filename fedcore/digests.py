"""Digests that lie inside the JSON that they cover, so that one atomic write changes both."""

import hashlib
import json
from pathlib import Path
from typing import Any

from fedcore.errors import DamagedFileError

DIGEST = "sha256"


def json_digest(content: object) -> str:
    """SHA-256 of a JSON value. It does not depend on the indentation or on the order of keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def json_with_digest(content: dict[str, Any]) -> str:
    """The text to store: `content`, with its own digest as one more field."""
    plain = {key: value for key, value in json.loads(json.dumps(content)).items() if key != DIGEST}
    text = json.dumps(plain | {DIGEST: json_digest(plain)}, indent=1, ensure_ascii=False)
    return text.encode(errors="backslashreplace").decode()  # a lone surrogate becomes JSON's escape for it


def read_checked_json(path: Path) -> dict[str, Any]:
    """A stored JSON object, once its digest has been checked. Files of fedcore 0.1.0 have none."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise DamagedFileError(path, "it is not a JSON object")
    if DIGEST in content and content[DIGEST] != json_digest({k: v for k, v in content.items() if k != DIGEST}):
        raise DamagedFileError(path)
    return content
