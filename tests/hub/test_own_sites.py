import json

import pytest

from fedcore.core.errors import InputError
from fedcore.local.broker import LOGINS
from fedcore.local.deployment import Logins
from fedcore.local.own_sites import OwnSites
from fedcore.site.config import SiteFile, worker_settings


def start(folder, has_outsiders):
    """What a start of "fedcore hub run --no-workers --consent updates" gives its one site."""
    sites = OwnSites(
        folder, {"oslo": {"pets": folder / "pets"}}, ["updates"], Logins.read(folder / LOGINS), None, print
    )
    login, (hosted,) = sites.prepare(has_outsiders)["oslo"], worker_settings(folder / "sites/oslo.json").sites
    assert hosted.login == login
    return hosted


def test_a_hubs_own_site_keeps_the_deployed_policy_its_edits_and_its_new_password(tmp_path):
    Logins.fresh(["oslo"]).write(tmp_path / LOGINS)
    alone, opened = start(tmp_path, has_outsiders=False), start(tmp_path, has_outsiders=True)
    assert [(one.site.policy.thumbnails, one.site.policy.consent) for one in (alone, opened)] == [
        (True, ["updates"]),
        (False, []),
    ]
    assert opened.login.password != alone.login.password
    written = SiteFile.load(file := tmp_path / "sites/oslo/site.yaml")
    assert (written.settings(), written.login()) == (opened.site, opened.login)

    file.write_text(json.dumps({"name": "oslo", "policy": {"leastGroup": 7}}))
    again = start(tmp_path, has_outsiders=False)  # as after restoring a store from before anyone joined
    assert (again.login, again.site.policy.least_group, again.site.policy.approval) == (opened.login, 7, True)
    file.write_text(json.dumps({"name": "oslo", "policy": {"leastGruop": 7}}))
    with pytest.raises(InputError, match='Did you mean "leastGroup"'):
        start(tmp_path, has_outsiders=True)
