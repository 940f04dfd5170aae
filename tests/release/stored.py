"""Unpacks the data that fedcore 0.1.0 stored, and compares today's answers with the ones that it gave."""

import contextlib
import json
import shlex
import tarfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from typer.testing import CliRunner

from fedcore.analyses.provenance import tracing
from fedcore.cli.main import app
from fedcore.local.deployment import free_port

ARCHIVE, PLUGINS = Path(__file__).with_name("0.1.0.tar.xz"), Path(__file__).with_name("plugins")
RECORDED_PORT, RECORDED_FOLDER = "4222", "/srv/fedcore"
SHARED_REMAINDER = 0.015  # logits. Under secure aggregation, the sites now share what 0.1.0 left as a remainder.


def unpack(folder):
    """The files as they were stored, except that the settings name a free port and this folder."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="tar")
    port = str(free_port())
    for name in ("hub/*.json", "hub/sites/*.json", "analysts.json", "tartu/site.yaml", "*/login.json"):
        for path in folder.glob(name):
            text = path.read_text().replace(f"127.0.0.1:{RECORDED_PORT}", f"127.0.0.1:{port}")
            text = text.replace(RECORDED_FOLDER, str(folder))
            path.write_text(text.replace(f'"port": {RECORDED_PORT}', f'"port": {port}'))
    return folder


@cache
def recorded(name):
    """`answers` has what each command printed, and `interface` the public names."""
    with tarfile.open(ARCHIVE) as archive:
        return json.load(archive.extractfile(f"{name}.json"))


def weighed_as_then():
    """Makes tracing weigh a site's residual by the mean gradient, as 0.1.0 did, so that the scores can be compared."""
    return patch.object(tracing, "_stressed", lambda path, target, *_: path.mean_gradient(target, tracing.TOLERANCE)[0])


def fedcore_in(folder, command):
    """What the command prints, parsed if it is JSON. It runs in this process, so torch is imported only once."""
    with contextlib.chdir(folder), weighed_as_then():
        printed = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert printed.exit_code == 0, printed.output
    return json.loads(printed.stdout) if "--json" in command else printed.stdout


def assert_answers(now, command):
    """Compares a command's output with 0.1.0's.

    The concepts' effects and their order are left out, since 0.1.0 filled a concept with a flat colour.
    """

    def without_effects(explained):
        concepts = [one | {"effect": type(one["effect"])} for one in explained.get("concepts") or ()]
        return explained | {"concepts": sorted(concepts, key=lambda one: one["id"])}

    then = recorded("answers")[command]
    if command.startswith("explain"):
        now, then = (list(map(without_effects, rows)) for rows in (now, then))
    assert_holds(now, then, tolerance=SHARED_REMAINDER if "secure" in command else 1e-4)


def assert_holds(now, then, place="answer", tolerance=1e-4):
    """Asserts that `now` has all that `then` has. It may add fields, and numbers may differ by rounding."""
    if isinstance(then, dict):
        assert then.keys() <= now.keys(), place
        for key in then:
            assert_holds(
                now[key],
                then[key],
                f"{place}.{key}",
                tolerance if key in ("sites", "score", "share", "remainder") else 1e-4,
            )
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]", tolerance)
    else:
        assert now == (pytest.approx(then, rel=1e-4, abs=tolerance) if isinstance(then, float) else then), place


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
