"""A run's figures by round, as TensorBoard events."""

from collections.abc import Iterator
from pathlib import Path

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from fedcore.files import replacing
from fedcore.report.summary import Json


def write_events(summary: Json, folder: Path) -> None:
    """Not through SummaryWriter, which would add a file at every rebuild, and put this machine's name in it."""
    with replacing(folder / "events.out.tfevents.fedcore") as draft:
        writer = RecordWriter(str(draft.absolute()))
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        for step, tag, value in _scalars(summary):
            if isinstance(value, float):
                scalar = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
                writer.write(Event(step=step, summary=scalar).SerializeToString())
        writer.close()


def _scalars(summary: Json) -> Iterator[tuple[int, str, object]]:
    train, monitor = summary["train"] or {}, summary["monitor"] or {}
    for record in train.get("rounds", []):
        yield record["round"], "train/loss", record["trainLoss"]
        yield record["round"], "train/learningRate", record["learningRate"]
        yield from ((record["round"], f"val/{name}", value) for name, value in (record["val"] or {}).items())
    for reading in monitor.get("rounds", []):
        for name in ("deletionAuc", "faithfulness"):
            yield reading["round"], f"monitor/{name}", reading[name]["mean"]
            yield reading["round"], f"monitor/{name}Std", reading[name]["std"]
        for site, own in reading["bySite"].items():
            yield from ((reading["round"], f"{name}/{site}", value) for name, value in own.items())
    for part in ("test", "personalised", "external"):
        yield from (
            (train.get("bestRound", 0), f"{part}/{name}", value) for name, value in (summary[part] or {}).items()
        )
