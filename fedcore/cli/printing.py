"""What the commands print."""

import sys
from pathlib import Path


def plain(text: str) -> str:
    """Users' text with its control characters spelt out, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def out(text: str) -> None:
    print(plain(text))


def err(text: str) -> None:
    print(plain(text), file=sys.stderr)


def print_outcome(folder: Path) -> None:
    from fedcore.report.folder import MODEL, REPORT, read_summary
    from fedcore.report.page import images_with, largest_effects

    summary = read_summary(folder)
    for warning in summary["warnings"]:
        err(f"Warning: {warning}")
    if test := summary["test"]:
        best = f" (round {summary['train']['bestRound']})" if summary["train"] else ""
        out(f"Test accuracy {test['accuracy']:.1%}, macro-F1 {test['macroF1']:.3f}{best}")
    if highlights := largest_effects(summary["concepts"]):
        out(f"{len(summary['concepts'])} concepts. The largest effects, in logits:")
        width = max(len(concept["id"]) for concept in highlights)
        for concept in highlights:
            figures = f"{concept['effect']:+.2f}  covers {concept['area']:.0%} of {images_with(concept)} images"
            out(f"  {concept['id']:{width}}  {figures}")
    out(f"Model:  {folder / MODEL}\nReport: {folder / REPORT}")
