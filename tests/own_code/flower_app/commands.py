"""Gives the fedcore commands of given.json, and writes down what they print."""

import json
import os
from pathlib import Path

from tests.commands import printed

PEER = Path(os.environ["PEER"])

if __name__ == "__main__":
    commands = json.loads((PEER / "given.json").read_text())
    (PEER / "found.json").write_text(json.dumps([printed(*command) for command in commands]))
