import json

import pytest

from fedcore.core.errors import InputError
from fedcore.site.config import SiteFile, starter

LOGIN = {"url": "tls://hub.example.org:4222", "user": "site-tartu", "password": "hunter2"}


def loaded(folder, text, login=LOGIN):
    (folder / "site.yaml").write_text(text)
    (folder / "login.json").write_text(login if isinstance(login, str) else json.dumps(login))
    return SiteFile.load(folder / "site.yaml")


@pytest.mark.parametrize("name", ["tartu", "no", "007", "Tartu Ülikool: #1", "🏥"])
def test_the_starter_loads_asks_for_approval_and_has_its_paths_beside_it(tmp_path, name):
    site = loaded(tmp_path, starter(name, "wss://hub.example.org", LOGIN["url"]))
    assert (site.name, site.hub, site.state, site.policy.approval) == (
        name,
        "wss://hub.example.org",
        tmp_path / "state",
        True,
    )


def test_a_dataset_is_a_path_or_a_dataset_files_fields(tmp_path):
    text = "name: tartu\ndatasets: {my_a: x, b: {path: y, classes: {no_dr: normal}}}\npolicy: {least_group: 5}"
    site = loaded(tmp_path, text)
    assert {name: spec.path for name, spec in site.datasets.items()} == {"my_a": tmp_path / "x", "b": tmp_path / "y"}
    assert (site.datasets["b"].classes, site.policy.least_group) == ({"no_dr": "normal"}, 5)


@pytest.mark.parametrize(
    ("text", "login", "words"),
    [
        (
            "name: tartu\npolicy: {aproval: true}",
            LOGIN,
            'line 2: policy.aproval is not a field. Did you mean "approval"',
        ),
        ("name: tartu\napproval: true", LOGIN, "Did you mean policy.approval?"),
        ("name: tartu\nhub: https://hub.example.org", LOGIN, "Write tls://HOST:PORT or wss://HOST"),
        ("name: tartu\nformat: 2", LOGIN, "Upgrade fedcore"),
        ("name: oslo", LOGIN, 'is not for the site "oslo"'),
        ("name: tartu\ncredentials: gone.json", LOGIN, "gone.json: No such file"),
        ("name: tartu", json.dumps(LOGIN)[:-1], "login.json is damaged"),
    ],
)
def test_a_fault_is_named_and_the_password_is_not(tmp_path, text, login, words):
    with pytest.raises(InputError) as caught:
        loaded(tmp_path, text, login).login()
    assert words in str(caught.value)
    assert "hunter2" not in str(caught.value)
