"""What the programs say that they did, read from their logs as they write them."""

import json
import re
import time

PHASES = {
    "segmenting": r"concepts\.assign",
    "clustering": r"concepts\.(grow|kmeans|newcomers|welcome|final|silhouettes)",
    "scoring": r"concepts\.(typicality|pools|cavs|fit|scores|checks|effects|presence|completeness)",
    "ending": r"concepts\.(planes|map|galleries)|hand-back|end",
    "tracing": r"provenance|accounts",
    "validating": r"train\.\d+\.val|best|last|heatmaps",
    "training": r"train",
    "testing": r"test|newcomers|welcome",
    "starting": r"",
}


def phase_of(step):
    return next(phase for phase, pattern in PHASES.items() if re.match(pattern, step))


class Witness:
    def __init__(self, logs):
        self._read = {path: path.stat().st_size for path in logs.glob("[chw]*.log")}
        self.records, self.tracebacks = [], []
        self.commits = {}  # each one's step and time, by sequence
        self.holder = None

    def listen(self, runs):
        for path, offset in self._read.items():
            with path.open("rb") as stream:
                stream.seek(offset)
                whole = (fresh := stream.read())[: fresh.rfind(b"\n") + 1]
            self._read[path] += len(whole)
            for line in whole.decode(errors="replace").splitlines():
                if "Traceback" in line:
                    self.tracebacks.append(f"{path.name}: {line[:2000]}")
                if line.startswith("{") and line.endswith("}") and (record := json.loads(line)).get("run") in runs:
                    self._note(path.stem, record)

    def said(self, event):
        return [record for record in self.records if record["event"] == event]

    def _note(self, program, record):
        self.records.append(record)
        if record["event"] == "committed":
            self.commits.setdefault(record["sequence"], (record["step"], time.monotonic()))
        if record["event"] == "took the lease":
            self.holder = program
