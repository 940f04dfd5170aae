"""`fedcore models fetch` gathers all that a run loads. The check is to load it all where nothing else is."""

import os
import subprocess
import sys

import pytest

from tests.commands import fedcore, write_experiment

LOADING = """
import sys
from pathlib import Path
from fedcore.models.foundation.catalogue import digests_of, image_text_file
from fedcore.models.factory import starting_classifier
from fedcore.spec.loading import load_experiment
spec = load_experiment(Path(sys.argv[1])).spec
starting_classifier(spec, ["a", "b"])
if spec.concepts:
    digests_of(spec.concepts), image_text_file(spec.concepts)
"""


@pytest.mark.parametrize(
    "spec",
    [
        {"model": {"name": "resnet18"}, "concepts": {}},
        {"model": {"name": "hf:sentence-transformers/all-MiniLM-L6-v2"}},
    ],
)
def test_the_folder_is_enough_with_no_hub_and_no_cache(tmp_path, spec):
    def load():
        return subprocess.run([sys.executable, "-c", LOADING, file], env=bare, capture_output=True, text=True)

    file, folder, nothing = write_experiment(tmp_path, train={}, **spec), tmp_path / "models", str(tmp_path / "nothing")
    bare = os.environ | dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "FEDCORE_CACHE"], nothing)
    bare |= {"HF_HUB_OFFLINE": "1", "FEDCORE_MODELS": str(folder)}
    listed = fedcore("models", "fetch", file, "--out", folder).stdout
    assert subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=folder).returncode == 0
    assert (done := load()).returncode == 0, done.stderr
    (folder / listed.split()[-1]).unlink()
    assert "InputError" in load().stderr


def test_a_folder_of_something_else_is_left_alone(tmp_path):
    file = write_experiment(tmp_path, model={"name": "small_cnn"}, train={})
    assert "Give a new or empty one" in fedcore("models", "fetch", file, "--out", tmp_path, status=2).stderr
    assert list(tmp_path.iterdir()) == [file]
