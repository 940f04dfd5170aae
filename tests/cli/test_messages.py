import os
import socket
import subprocess
import sys

import pytest

from fedcore.core.text import plain
from fedcore.local.progress import ProgressLine
from tests.commands import SMALL, fedcore, write_experiment
from tests.pictures import write_classes
from tests.web import serving

STATUS_NEEDS = ["annotated_types", "msgpack", "nats", "prometheus_client", "pydantic", "structlog", "tenacity", "typer"]


@pytest.fixture
def here(tmp_path):
    write_classes(tmp_path / "photos", {"cat": 3, "dog": 3})
    (tmp_path / "empty").mkdir()
    write_classes(tmp_path / "one", {"cat": 3})
    write_experiment(tmp_path, **SMALL)
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data absent --sites 2", "absent does not exist. Give a folder of class folders"),
        ("--data empty --sites 2", "empty holds no usable images."),
        ("--data photos/cat --sites 2", "it is not inside a class folder"),
        ("--data one --sites 2", 'only the class "cat"'),
        ("--data photos", "Give either --data PATH --sites N, or --site NAME=PATH"),
        ("--data . --sites 2", "lies inside the data"),
        ("--site photos", "as in --site tartu=photos"),
        ("--site a=photos --site a=one", 'names "a" twice'),
    ],
)
def test_bad_data_is_named_and_no_folder_is_made(here, arguments, message):
    assert message in fedcore("run", "experiment.yaml", *arguments.split(), "--out", "run", status=2, cwd=here).stderr
    assert not (here / "run").exists()


def test_a_misspelt_field_is_named(here):
    write_experiment(here, train={"round": 3})
    done = fedcore("run", "experiment.yaml", "--site", "a=photos", "--out", "run", status=2, cwd=here)
    assert done.stderr == 'experiment.yaml, line 6: spec.train.round is not a field. Did you mean "rounds"?\n'


def test_a_model_that_the_hub_lacks_is_not_blamed_on_the_connection(here):
    write_experiment(here, model={"name": "inception_v3"}, train={})
    with serving(here / "empty") as hub:
        environment = {**os.environ, "HF_ENDPOINT": hub, "HF_HUB_CACHE": str(here / "hub"), "HF_HUB_OFFLINE": "0"}
        done = fedcore(
            "run", "experiment.yaml", "--site", "a=photos", "--out", "run", status=2, cwd=here, env=environment
        )
    assert "timm/inception_v3.tv_in1k is not available" in done.stderr
    assert "HTTP 404" in done.stderr
    assert "FEDCORE_MODELS" in done.stderr


def test_a_folder_with_other_files_is_never_used_for_a_run(here):
    done = fedcore("run", "experiment.yaml", "--site", "a=photos", "--out", "one", status=2, cwd=here)
    assert "is not a run folder" in done.stderr
    assert [path.name for path in (here / "one").iterdir()] == ["cat"]


@pytest.mark.parametrize(
    ("arguments", "names_a_device"),
    [("export a --out a.pt2", False), ("compare a b --hub hub", False), ("compare a b", True)],
)
def test_only_a_command_that_computes_on_a_device_names_it(tmp_path, arguments, names_a_device):
    """The runs do not exist, so each command stops once it has begun."""
    assert ("Computing on" in fedcore(*arguments.split(), status=2, cwd=tmp_path).stderr) == names_a_device


def test_the_command_and_the_launcher_import_no_torch():
    code = "import sys, fedcore.cli.main, fedcore.local.launch; print({'torch', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_name_cannot_steer_the_terminal():
    assert plain("é\x1b[2J\udce9") == "é\\x1b[2J\\udce9"


def test_time_left_follows_the_pace_since_a_resumed_stage_first_moved(capsys):
    clock = iter([0, 10, 30])
    line = ProgressLine(clock.__next__)
    for progress in (0, 0.5, 0.6):
        line.show("Training", progress)
    assert capsys.readouterr().err == "Training\nTraining: 60%, about 80 s left\n"


def imported_by(*arguments):
    """The modules that a Python command imports, and its stderr."""
    said = subprocess.run([sys.executable, "-X", "importtime", *arguments], capture_output=True, text=True).stderr
    return {line.rpartition("|")[2].strip() for line in said.splitlines() if line.startswith("import time:")}, said


def test_status_loads_only_the_libraries_that_it_needs():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"nats://a:b@127.0.0.1:{closed.getsockname()[1]}"
        loaded, said = imported_by("-m", "fedcore", "status", "--hub", hub)
    assert "No hub answers" in said
    assert "nats.aio.client" in loaded
    # nats-py imports aiohttp's client, and structlog imports rich, whenever those are installed.
    needed, _ = imported_by("-c", "from pydantic import BaseModel; import " + ", ".join(STATUS_NEEDS))
    allowed = {"fedcore", *STATUS_NEEDS, *sys.stdlib_module_names}
    assert {module for module in loaded - needed if module.partition(".")[0] not in allowed} == set()
    assert not loaded & {"numpy", "torch", "matplotlib", "fedcore.bus.websocket", "fedcore.local.progress"}
