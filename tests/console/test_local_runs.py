"""`fedcore console` beside a `fedcore run` on the same machine."""

import re

from tests.commands import started, summary_of, wait_until, write_experiment
from tests.console.served import console
from tests.pictures import write_classes


def test_a_local_run_appears_and_is_suspended_resumed_and_cancelled(nats_server, tmp_path):
    data = write_classes(tmp_path / "pets", {"cat": 20, "dog": 20})

    def run(rounds, name):
        experiment = write_experiment(tmp_path, model={"name": "small_cnn"}, train={"rounds": rounds})
        return started("run", experiment, "--data", data, "--sites", 2, "--out", tmp_path / "runs" / name)

    def is_in(state):
        return f'"state {state}"' in served.ask(path).text.partition("</h1>")[0]

    with console("console", cwd=tmp_path) as served:
        assert "There are no runs" in served.ask().text
        endless = run(100_000, "endless")
        try:
            wait_until(lambda: "runs/endless" in served.ask().text)
            path = re.search(r'href="(/runs/\w+)"', served.ask().text)[1]
            wait_until(lambda: "site-2 counted in" in served.ask(path).text)
            for desired, state in (("suspend", "Suspended"), ("run", "Running")):
                assert served.ask(f"{path}/state", {"state": desired}).status == 303
                wait_until(lambda state=state: is_in(state))
            assert served.ask(f"{path}/state", {"state": "cancel"}).status == 303
            assert "cancelled in the console" in endless.communicate(timeout=60)[1]
        finally:
            if endless.poll() is None:
                endless.terminate()
        assert (endless.returncode, is_in("Stopped")) == (1, True)

        assert run(2, "short").wait(300) == 0
        path = re.search(r'href="(/runs/\w+)"><b>runs/short', served.ask().text)[1]
        page, summary = served.ask(path).text, summary_of(tmp_path / "runs/short")
    assert f"site-1: {summary['train']['rounds'][1]['valBySite']['site-1']['loss']:.3f} in round 2" in page
    assert summary["findings"][0]["text"][:30] in page
