"""The version of what a hub and its sites say to each other. They work together only if theirs is the same.

Each side names its version in a header, which is the one part of a message that every version can read.
"""

import re
from functools import cache
from typing import Literal

PROTOCOL = 2
VERSION_HEADER = "Fedcore-Version"
GREETING = "hub"  # the notice that holds the hub's version, where a site can read it before it has any task


@cache
def own_version() -> str:
    from importlib.metadata import version

    return f"{version('fedcore-xai')}, protocol {PROTOCOL}"


def incompatibility(peer: Literal["hub", "site"], version: str | None) -> str | None:
    """Says which side to upgrade, if the peer's `version` is of another protocol. One that names none is older."""
    named = re.search(r"protocol (\d{1,6})", version or "")
    if (theirs := int(named[1]) if named else 0) == PROTOCOL:
        return None
    this = "site" if peer == "hub" else "hub"
    return (
        f"The {peer} has {f'fedcore {version:.60}' if named else 'an older fedcore'}, and the {this} has "
        f"fedcore {own_version()}. Upgrade the {peer if theirs < PROTOCOL else this}."
    )
