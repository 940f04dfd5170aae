"""Who gets into a console. Its runs are those that fedcore 0.1.0 stored."""

import re

import psutil
import pytest

from fedcore.console.gate import Gate
from fedcore.core.errors import InputError
from tests.commands import fedcore
from tests.console.served import console
from tests.release.stored import unpack


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with console("console", unpack(tmp_path_factory.mktemp("stored"))) as served:
        yield served


@pytest.fixture(scope="module")
def paths(local):
    runs = re.findall(r'href="(/runs/\w+)"', local.ask().text)
    assert runs
    return ["/", "/console.js", *(run + part for run in runs for part in ("", "/concepts", "/report"))]


def test_it_listens_on_loopback_alone(local):
    listening = [one.laddr.ip for one in local.process.net_connections() if one.status == psutil.CONN_LISTEN]
    assert listening == ["127.0.0.1"]


def test_every_page_of_an_earlier_releases_runs_opens(local, paths):
    statuses = {path: local.ask(path).status for path in paths}
    finished = [path for path in paths if path.endswith("/report") and statuses[path] == 200]
    assert len(finished) >= 2
    assert set(statuses.values()) <= {200, 404}  # an unfinished run has no report
    assert any("Who took part" in local.ask(path.removesuffix("/report")).text for path in finished)


def test_nothing_is_given_without_the_token(local, paths):
    for path in [*paths, "/no-such-page"]:
        assert local.ask(path, with_token=False).status == 401
    for wrong in ("", "x", local.token[:-1], "%C3%A9"):
        assert local.ask(f"/?token={wrong}", with_token=False).status == 401
    assert local.ask(f"{paths[2]}/state", {"state": "cancel"}, with_token=False).status == 401


def test_the_token_moves_into_a_cookie_that_other_sites_and_scripts_cannot_use(local):
    answer = local.ask(f"/?token={local.token}", with_token=False)
    cookie = answer.headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=Strict" in cookie
    assert local.token not in answer.text
    assert local.ask(with_token=False, Cookie=cookie.partition(";")[0]).status == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "script"},
        {"Sec_Fetch_Site": "same-site", "Sec_Fetch_Dest": "iframe"},
        {"Host": "rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "["},
    ],
)
def test_even_the_token_does_not_help_another_origin(local, paths, headers):
    assert local.ask(**headers).status in (400, 403)
    assert local.ask(f"{paths[2]}/state", {"state": "suspend"}, **headers).status in (400, 403)
    assert local.ask(Origin=local.origin, Sec_Fetch_Site="same-origin").status == 200


def test_a_page_that_has_not_changed_is_not_sent_again(local):
    assert local.ask(If_None_Match=local.ask().headers["ETag"]).status == 304


@pytest.mark.parametrize("path", ["/runs/none", "/runs/..%2F..%2Fetc", "/compare?first=a&second=b"])
def test_an_unknown_run_is_a_page_that_says_so(local, path):
    answer = local.ask(path)
    assert (answer.status, "There is no such run" in answer.text) == (404, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"host": "0.0.0.0", "user_header": "X-User"}, "could forge"),
        ({"administrators": ("ada",)}, "Add --user-header"),
        ({"url": "https://example.org/console"}, "without a path"),
    ],
)
def test_unsafe_or_idle_settings_are_refused(settings, words):
    with pytest.raises(InputError, match=words):
        Gate(**settings)


def test_a_port_that_is_taken_gets_a_clear_message(local, tmp_path):
    assert "Cannot listen" in fedcore("console", tmp_path, "--port", local.origin.rpartition(":")[2], status=2).stderr
