"""A new user types the manual's commands, page after page. The cluster suite does so for the Kubernetes pages."""

import shutil
import subprocess

from tests.commands import summary_of, wait_until
from tests.manual import blocks, typed
from tests.pictures import write_classes

LOCAL = [
    "README.md",
    "docs/reference/data-formats.md",
    "docs/reference/cli.md",
    "docs/reference/report.md",
    "docs/explanation/attribution.md",
    "docs/explanation/provenance.md",
    "docs/how-to/unlearn-a-site.md",
]


def test_the_commands_for_one_machine(nats_server, tmp_path):
    write_classes(tmp_path / "photos", {"cat": 20, "dog": 20}, size=28)
    shutil.copy(write_classes(tmp_path / "scans", {"cat": 2}, seed=1) / "cat/1-0.png", tmp_path / "new.jpg")
    lines = [line for page in LOCAL for block in blocks(page, "sh") for line in block.splitlines()]
    for line in (line.replace("[", "").replace("]", "") for line in lines if line.startswith("fedcore ")):
        process = typed(line, tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        printed, errors = process.communicate()
        assert (process.returncode, bool(printed)) == (0, True), (line, errors)
    assert summary_of(tmp_path / "runs/first")["test"]["accuracy"] == 1
    assert summary_of(tmp_path / "runs/second")["undo"]["site"] == "site-3"
    assert len(list((tmp_path / "heatmaps").iterdir())) == 3


def test_the_commands_for_a_hub(nats_server, tmp_path):
    for seed, site in enumerate(("oslo", "tartu")):
        write_classes(tmp_path / site / "pets", {"cat": 10, "dog": 10}, seed=seed)
    spec = "{dataset: pets, model: {name: small_cnn}, train: {rounds: 1}, participation: {sites: 2}}"
    (tmp_path / "pets.yaml").write_text(f"{{metadata: {{name: pets}}, spec: {spec}}}")
    starting, *rest = blocks("docs/how-to/run-a-hub.md", "sh")[0].splitlines()
    hub = typed(f"exec {starting.removesuffix('&')}", tmp_path, stderr=subprocess.PIPE)
    try:
        assert any("The hub is up" in line for line in hub.stderr)
        assert typed("\n".join(rest), tmp_path).wait(600) == 0
    finally:
        programs = hub.children(recursive=True)
        hub.terminate()
        wait_until(lambda: not any(program.is_running() for program in programs))
    assert list(summary_of(tmp_path / "runs/pets")["sites"]) == ["oslo", "tartu"]
