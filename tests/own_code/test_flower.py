"""The real Flower, in an environment and a network namespace of its own."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.peer import flower
from tests.commands import summary_of, write_experiment

APP = Path(__file__).with_name("flower_app")
MODEL = {"name": f"{APP}/client.py:Net", "imageSize": 28, "preprocessing": {"channels": 1, "mean": [0.5], "std": [0.5]}}


def beside_flower(*commands):
    """Gives what each fedcore command prints. They run in one process, in the environment that has Flower."""
    return flower(
        [list(map(str, command)) for command in commands], "python", "-m", "tests.own_code.flower_app.commands"
    ).found


def test_a_numpy_client_trains_unchanged(nats_server, real_data, tmp_path):
    train = {"trainer": f"{APP}/client.py:FlowerClient", "rounds": 4, "localEpochs": 2}
    data = ["--data", real_data / "mnist/mnist.npz", "--limit", 1500, "--sites", 2]
    beside_flower(["run", write_experiment(tmp_path, model=MODEL, train=train), *data, "--out", tmp_path / "run"])
    assert summary_of(tmp_path / "run")["test"]["accuracy"] > 0.85


@pytest.mark.parametrize(("api", "mislabelling"), [("messages", 2), ("results", 1)])
def test_a_recorded_simulations_mistakes_are_traced_to_the_mislabelling_client(real_data, tmp_path, api, mislabelling):
    digits, folder = np.load(file := real_data / "mnist/mnist.npz"), tmp_path / "recorded"
    given = {"api": api, "digits": str(file), "folder": str(folder), "model": MODEL, "mislabelling": mislabelling}
    flowers = np.array(flower(given, "python", APP / "simulation.py").found)

    (mistakes := tmp_path / "mistakes").mkdir()
    for row in np.flatnonzero((digits["test_labels"] == 4) & (flowers == 9))[:20]:
        Image.fromarray(digits["test_images"][row]).save(mistakes / f"{row}.png")
    np.savez(test := tmp_path / "test.npz", train_images=digits["test_images"], train_labels=digits["test_labels"])
    trace, options = ["trace", folder, mistakes], ["--code", APP / "client.py", "--json"]
    commands = [trace, [*trace, "--round", 4], ["evaluate", folder, "--data", test]]
    commands.append(["explain", folder, min(mistakes.iterdir()), "--out", tmp_path / "case.html"])
    whole, last, tested, (explained,) = map(json.loads, beside_flower(*([*command, *options] for command in commands)))

    assert tested["accuracy"] == pytest.approx((flowers == digits["test_labels"]).mean(), abs=1e-3)
    assert (explained["label"], explained["sites"][0]["site"]) == ("9", str(mislabelling))
    for traces in (whole, last):
        firsts = Counter(one["sites"][0]["site"] for one in traces)
        assert firsts[str(mislabelling)] >= 0.9 * len(traces) >= 9
    assert all(sum(site["added"] for site in one["sites"]) == pytest.approx(one["change"], rel=0.05) for one in whole)
