"""The zebra experiment of Kim et al. (2018), at three sites, on a pretrained ResNet-18. `-s` shows its figures."""

import numpy as np
import pytest
import torch
from captum.concept import TCAV, Classifier, Concept
from scipy.stats import binom

from fedcore.analyses.concepts.tcav import uncertainty
from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.analyses.concepts.tcav.cav import unit
from fedcore.data.readers.images import read_image
from fedcore.data.scanning import scan
from fedcore.models.networks import network_of

TEXTURES = ["striped", "dotted", "zigzagged"]


@pytest.fixture(scope="module")
def sites(real_data, tmp_path_factory):
    root, sources = tmp_path_factory.mktemp("zebra"), {"zebra": "tcav-zebra/zebra", "church": "imagenet-nette5/church"}
    sources |= {f"_concepts/{name}": f"tcav-zebra/{name}" for name in (*TEXTURES, "random")}
    for name, source in sources.items():
        for number, file in enumerate(sorted((real_data / source).iterdir())[: 9 if name == "church" else None]):
            (link := root / "abc"[number % 3] / name / file.name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    return {site: root / site for site in "abc"}


@pytest.fixture(scope="module")
def results(run, sites):
    own = [{"name": name, "against": "random", "classes": ["zebra"]} for name in TEXTURES]
    return run(sites, {"own": own, "perClass": 1, "imagesPerClass": 1, "testImagesPerClass": 0})


@pytest.fixture(scope="module")
def zebras(results, sites):
    files = [data / e.file for data in sites.values() for e in scan(data, ["zebra"]).examples if e.split != "train"]
    return np.stack([results.model.card.framing(read_image(file)[1]) for file in files])


def test_striped_is_significant_for_zebra_and_beats_dotted(results):
    striped, dotted, _ = (concept.tcav for concept in results.findings.concepts[-3:])
    print(*(f"{concept.id}: {concept.tcav}" for concept in results.findings.concepts[-3:]), sep="\n")
    assert striped.q <= 0.05
    assert striped.z > max(0, dotted.z)
    assert striped.score > dotted.score
    assert min(striped.accuracy, dotted.accuracy) > 0.8


class Given(Classifier):
    """Hands Captum one of our CAVs, spread evenly over the layer's places."""

    def __init__(self, cav):
        self.cav = torch.tensor(cav).float().repeat_interleave(14 * 14)

    def train_and_eval(self, dataloader, **_):
        return None

    def weights(self):
        return torch.stack([self.cav, -self.cav])

    def classes(self):
        return [0, 1]


def test_scores_equal_captums_given_the_same_cavs(results, zebras, tmp_path):
    network = network_of(results.model).to(memory_format=torch.contiguous_format)
    inputs = network.inputs(zebras).contiguous()
    pair = [Concept(number, str(number), torch.utils.data.DataLoader(inputs[:2])) for number in range(2)]
    for number, (concept, cav) in enumerate(
        zip(results.findings.concepts[-3:], results.findings.dictionary.own_cavs, strict=True)
    ):
        theirs = TCAV(network, "backbone.layer3", classifier=Given(cav), save_path=str(tmp_path / str(number)))
        score = theirs.interpret(inputs, [pair], target=340)["0-1"]["backbone.layer3"]["sign_count"][0]
        assert (concept.tcav.score, concept.tcav.images) == (pytest.approx(score.item()), len(zebras))


def test_of_200_random_concepts_no_more_pass_than_chance_allows(results, zebras, real_data):
    probe, random = Probe(network_of(results.model), "layer3"), np.random.default_rng(0)
    photos = [results.model.card.framing(read_image(f)[1]) for f in sorted((real_data / "tcav-zebra/random").iterdir())]
    along, passed = probe.activations(np.stack(photos)) @ unit(probe.gradients(zebras, 340)).mean(axis=0), 0
    for _ in range(200):
        by_site = random.permutation(len(along))[:84].reshape(3, 28)
        summed = sum(uncertainty.contrasts(along[rows], np.arange(28) < 14, rows, random) for rows in by_site)
        passed += uncertainty.permutation_test(summed)[0] <= 0.05
    print(f"{passed} of 200 random concepts have p <= 0.05")
    assert 0 < passed <= binom.ppf(0.99, 200, 0.05)
