"""Real processes, really killed. Whatever dies, the model is that of an undisturbed run."""

import signal

import psutil
import pytest

from tests.commands import fedcore, log_of, started, summary_of, wait_until, write_experiment
from tests.pictures import write_classes

ROUNDS, SITES = 4, 3


@pytest.fixture(scope="module")
def command(nats_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")
    experiment = write_experiment(folder, model={"name": "small_cnn"}, train={"rounds": ROUNDS, "localEpochs": 8})
    return [
        "run",
        experiment,
        "--data",
        write_classes(folder / "data", {"cat": 60, "dog": 60}),
        "--sites",
        SITES,
        "--out",
    ]


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    fedcore(*command, run := tmp_path_factory.mktemp("undisturbed"))
    return summary_of(run)


def steps_in(run, program, event):
    return [record["step"] for record in log_of(run, program, event)]


def in_mid_round(command, run):
    """Returns with the coordinator frozen, after a site has replied to round 2 and before that round has closed."""
    launcher = started(*command, run)
    wait_until(lambda: "train.2.fit" in steps_in(run, "worker", "replied"))
    child(launcher, "coordinator").suspend()
    assert "train.2.fit" not in steps_in(run, "coordinator", "closed a round")
    return launcher


def child(launcher, name):
    return next(process for process in launcher.children() if name in " ".join(process.cmdline()))


def have_gone(processes):
    def has_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_gone, processes))


@pytest.mark.parametrize("victim", ["coordinator.main", "worker.main", "nats.conf"])
def test_a_program_killed_in_mid_round_is_restarted_and_the_run_is_the_same(command, undisturbed, tmp_path, victim):
    launcher = in_mid_round(command, tmp_path)
    coordinator = child(launcher, "coordinator.main")
    child(launcher, victim).kill()
    if victim != "coordinator.main":
        coordinator.resume()
    messages = launcher.communicate(timeout=180)[1]
    assert launcher.returncode == 0, messages
    assert "was stopped by SIGKILL. Starting it again." in messages
    assert summary_of(tmp_path) == undisturbed
    if victim == "coordinator.main":
        assert steps_in(tmp_path, "worker", "replied").count("train.2.fit") == SITES


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_stopped_launcher_leaves_no_process_and_the_same_command_resumes(command, undisturbed, tmp_path, how):
    launcher = in_mid_round(command, tmp_path)
    children = launcher.children(recursive=True)
    assert len(children) >= 3
    launcher.send_signal(how)
    messages = launcher.communicate(timeout=30)[1]
    wait_until(lambda: have_gone(children), seconds=10)
    assert "Traceback" not in messages
    assert "has not finished" in fedcore("report", tmp_path, status=2).stderr

    assert "Resuming" in fedcore(*command, tmp_path).stderr
    assert summary_of(tmp_path) == undisturbed
    assert steps_in(tmp_path, "worker", "replied").count("train.1.fit") == SITES


def test_a_second_command_cannot_enter_a_running_folder(command, tmp_path):
    launcher = in_mid_round(command, tmp_path)
    try:
        assert "Another fedcore is running" in fedcore(*command, tmp_path, status=2).stderr
    finally:
        launcher.kill()
        launcher.communicate()
