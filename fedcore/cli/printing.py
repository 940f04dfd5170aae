"""What the commands print."""

import sys
from pathlib import Path

from fedcore.errors import listing


def plain(text: str) -> str:
    """Users' text with its control characters spelt out, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def out(text: str) -> None:
    print(plain(text))


def err(text: str) -> None:
    print(plain(text), file=sys.stderr)


def print_outcome(folder: Path) -> None:
    from fedcore.report.folder import MODEL, REPORT, read_summary
    from fedcore.report.highlights import images_with, largest_effects, small_but_decisive

    summary = read_summary(folder)
    for warning in summary["warnings"]:
        err(f"Warning: {warning}")
    if test := summary["test"]:
        best = f" (round {summary['train']['bestRound']})" if summary["train"] else ""
        out(f"Test accuracy {test['accuracy']:.1%}, macro-F1 {test['macroF1']:.3f}{best}")
    for title, choose in [("Small but decisive concepts", small_but_decisive), ("Largest effects", largest_effects)]:
        if concepts := choose(summary["concepts"]):
            out(f"{title}:")
        for concept in concepts:
            width = max(len(other["id"]) for other in concepts)
            where = listing((site for site, images in concept["support"].items() if images), at_most=3)
            figures = f"{concept['effect']:+.2f} logits, {concept['area']:3.0%} of the image"
            out(f"  {concept['id']:{width}}  {figures}, in {images_with(concept)} images at {where}")
    out(f"Model:  {folder / MODEL}\nReport: {folder / REPORT}")
