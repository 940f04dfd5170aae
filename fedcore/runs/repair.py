"""Checks every file of a finished run folder, and restores those of which it has another copy."""

from pathlib import Path

from fedcore.analyses.concepts import dictionary
from fedcore.core.errors import DamagedFileError
from fedcore.core.files import write_whole
from fedcore.runs import layout
from fedcore.runs.folder import read_dictionary, read_model, read_summary
from fedcore.runs.integrity import Digests
from fedcore.runs.report import write_page_and_tables


def repair(folder: Path, spare_contents: list[bytes]) -> list[Path]:
    """Gives the files that it restored, and raises DamagedFileError for one that it cannot.

    `spare_contents` are what some files may have held. A private file that is missing was deleted on purpose.
    """
    from fedcore.runs.tensorboard import is_whole, replace_events, scalars_of

    summary, restored = read_summary(folder), []
    if layout.has_old_layout(summary):
        read_model(folder)
        return []
    digests, models = Digests(folder, summary), [folder / layout.MODEL, folder / layout.FINAL]
    for path in digests.files():
        if not path.exists() and path.name not in (layout.MODEL, layout.EXPERIMENT, layout.SOURCES):
            continue
        if path.name == dictionary.FILE:
            read_dictionary(folder)
        elif not digests.matches(path):
            twins = [other.read_bytes() for other in models if path in models and other.is_file()]
            if (content := next((c for c in (*spare_contents, *twins) if digests.would_match(path, c)), None)) is None:
                raise DamagedFileError(path, "it does not match its digest" if path.exists() else "it has gone")
            write_whole(path, content)
            restored.append(path)
    write_page_and_tables(summary, folder, (folder / layout.EXPERIMENT).read_text("utf-8"))
    if not is_whole(folder / layout.EVENTS):
        replace_events(scalars_of(summary), folder / layout.EVENTS)
    return restored
