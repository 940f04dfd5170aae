"""Real processes, really killed. Whatever dies, the model is that of an undisturbed run."""

import signal

import psutil
import pytest

from tests.commands import fedcore, log_of, started, summary_of, wait_until, write_experiment
from tests.pictures import write_classes

ROUNDS, SITES = 5, 3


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


@pytest.fixture
def mid_round(command, tmp_path):
    """A launcher whose coordinator is frozen after a site has replied to a round, and before that round has closed."""
    launcher = started(*command, tmp_path)
    try:
        for step in (f"train.{number}.fit" for number in range(2, ROUNDS + 1)):
            wait_until(lambda: step in steps_in(tmp_path, "worker", "replied"))  # noqa: B023
            child(launcher, "coordinator.main").suspend()
            if step not in steps_in(tmp_path, "coordinator", "closed a round"):
                yield launcher, step
                return
            child(launcher, "coordinator.main").resume()
        pytest.fail("every round closed before it could be caught")
    finally:
        if launcher.poll() is None:
            launcher.kill()
            launcher.communicate()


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
def test_a_program_killed_in_mid_round_is_restarted_and_the_run_is_the_same(undisturbed, mid_round, tmp_path, victim):
    launcher, step = mid_round
    coordinator = child(launcher, "coordinator.main")
    child(launcher, victim).kill()
    if victim != "coordinator.main":
        coordinator.resume()
    messages = launcher.communicate(timeout=180)[1]
    assert launcher.returncode == 0, messages
    assert "was stopped by SIGKILL. Starting it again." in messages
    assert summary_of(tmp_path) == undisturbed
    if victim == "coordinator.main":
        assert steps_in(tmp_path, "worker", "computed").count(step) == SITES


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=["kill -9", "Ctrl-C"])
def test_a_stopped_launcher_leaves_no_process_and_the_same_command_resumes(
    command, undisturbed, mid_round, tmp_path, how
):
    launcher, _ = mid_round
    children = launcher.children(recursive=True)
    assert len(children) >= 3
    launcher.send_signal(how)
    messages = launcher.communicate(timeout=30)[1]
    wait_until(lambda: have_gone(children), seconds=10)
    assert "Traceback" not in messages
    assert messages.count("Stopped.") == (how == signal.SIGINT)
    assert "is stopped" in fedcore("report", tmp_path, status=2).stderr

    assert "Resuming" in fedcore(*command, tmp_path).stderr
    assert summary_of(tmp_path) == undisturbed
    assert steps_in(tmp_path, "worker", "computed").count("train.1.fit") == SITES


def test_a_second_command_cannot_enter_a_running_folder(command, mid_round, tmp_path):
    assert "Another fedcore is running" in fedcore(*command, tmp_path, status=2).stderr
