"""What the commands print."""

import json
import sys
import textwrap
from collections.abc import Sequence

from fedcore.provenance.traces import Trace
from fedcore.texts import plain

SITES_SHOWN = 5


def out(text: str) -> None:
    print(plain(text))


def err(text: str) -> None:
    print(plain(text), file=sys.stderr)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, whatever its cells hold: another party's text cannot add one."""
    rows = [[cell.replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shortened(name: str) -> str:
    """A text on one line. A file's name stays whole."""
    return textwrap.shorten(name, 80, placeholder=" …") if len(name.split()) > 12 else name


def sites_in_words(trace: Trace) -> str:
    shown, rest = trace.sites[:SITES_SHOWN], len(trace.sites) - SITES_SHOWN
    width = max(len(one.site) for one in shown)
    lines = [f"  {one.site:{width}}  {one.share:4.0%}  ({one.score:+.2f})" for one in shown]
    lines += [f"  and {rest} more sites"] * (rest > 0)
    if trace.change and trace.remainder and abs(trace.remainder) > max(0.02 * abs(trace.change), 0.01):
        lines.append(f"  {trace.remainder:+.2f} of the change of {trace.change:+.2f} logits belongs to no one site.")
    return "\n".join(lines if trace.conclusive else [*lines, "  Inconclusive: no site stands out."])
