"""The table of disclosures, against the docs, the policy's schema and the site's chart."""

import json
import re
from typing import get_args

from fedcore.protocol.disclosures import DISCLOSURES, EXEMPT, Work
from tests.needs import REPOSITORY

DOCS = REPOSITORY / "docs"


def test_the_docs_list_every_kind_that_can_leave_a_site():
    pages = (page.read_text() for page in DOCS.rglob("*.md"))
    tables = [table for page in pages for table in re.findall(r"\| Kind \| What leaves \|\n((?:\|.*\n)+)", page)]
    assert tables
    for table in tables:
        kinds = [kind for row in table.splitlines() for kind in re.findall(r"`(\w+)`", row.split("|")[1])]
        assert sorted(kinds) == sorted(DISCLOSURES)


def test_a_policy_can_name_every_kind_of_task_that_is_not_exempt():
    assert set(get_args(Work)) == DISCLOSURES.keys() - {*EXEMPT, "names"}
    assert all(DISCLOSURES[kind].in_approval for kind in get_args(Work))


def test_the_sites_chart_takes_every_kind_that_a_policy_can_name():
    schema = json.loads((REPOSITORY / "helm/fedcore-site/values.schema.json").read_text())
    policy = schema["properties"]["policy"]["properties"]
    assert policy["tasks"]["items"]["enum"] == policy["outsideBudget"]["items"]["enum"] == list(get_args(Work))
