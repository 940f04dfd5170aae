"""Writes a run's metrics by round as TensorBoard events.

It does not use SummaryWriter, which would add a file at every resume and rebuild, with this machine's name in it.
"""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fedcore.analyses.attribution.workflow import monitor_by_tag
from fedcore.analyses.training.history import training_by_tag
from fedcore.core.files import sync, write_whole
from fedcore.core.values import Json

Scalar = tuple[int, str, object]  # a round, a tag and a value


def add_events(scalars: Iterable[Scalar], since: int, path: Path) -> None:
    """Appends events that supersede those from round `since` on. The file only grows, so TensorBoard can follow it."""
    if not (size := path.stat().st_size if path.exists() else 0) or (since == 0 and not is_whole(path)):
        return replace_events(scalars, path, since)
    try:
        with path.open("ab") as file:
            file.write(_records(_events(scalars, since)))
        sync(path)
    except OSError:
        os.truncate(path, size)  # half a record would hide all later ones
        raise


def replace_events(scalars: Iterable[Scalar], path: Path, since: int = 0) -> None:
    write_whole(path, _records([Event(file_version="brain.Event:2"), *_events(scalars, since)]))


def _events(scalars: Iterable[Scalar], since: int) -> list[Event]:
    return [Event(step=since, session_log=SessionLog(status=SessionLog.START))] + [
        Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)]))
        for step, tag, value in scalars
        if isinstance(value, float)
    ]


def _records(events: list[Event]) -> bytes:
    writer = RecordWriter(records := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    return records.getvalue()


def is_whole(path: Path) -> bool:
    """Whether every record has its checksums. A power cut may have torn the last one."""
    content, start = path.read_bytes() if path.is_file() else b"", 0
    writer = RecordWriter(again := io.BytesIO())
    while start < len(content):  # a record is its length, a checksum, the event and another checksum
        length = int.from_bytes(content[start : start + 8], "little")
        writer.write(content[start + 12 : start + 12 + length])
        start += 16 + length
    return bool(content) and again.getvalue() == content


def scalars_of(summary: Json) -> Iterator[Scalar]:
    return ((number, tag, value) for number, by_tag in _by_round(summary) for tag, value in by_tag.items())


def _by_round(summary: Json) -> Iterator[tuple[int, Json]]:
    train, monitor = summary["train"] or {}, summary["monitor"] or {}
    yield 0, {f"val/{name}": value for name, value in (train.get("startVal") or {}).items()}
    for record in train.get("rounds", []):
        yield record["round"], training_by_tag(record["trainLoss"], record["learningRate"], record["val"] or {})
    for reading in monitor.get("rounds", []):
        for key, suffix in [("mean", ""), ("std", "Std")]:
            yield reading["round"], monitor_by_tag(reading["deletionAuc"][key], reading["faithfulness"][key], suffix)
        for site, own in (reading["bySite"] or {}).items():
            yield reading["round"], {f"{name}/{site}": value for name, value in own.items()}
    for part in ("test", "personalised", "external"):
        yield train.get("bestRound", 0), {f"{part}/{name}": value for name, value in (summary[part] or {}).items()}
