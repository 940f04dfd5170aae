"""Workers' turns on the cores. A lock on a file holds between two threads as it does between two processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from fedcore.site import turns
from fedcore.site.turns import Turns


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(turns, "BRIEF", 0)
    monkeypatch.setattr(turns, "TURN", 0.02)


@pytest.mark.parametrize("seats", [1, 2])
def test_no_more_workers_compute_than_there_are_seats_and_none_waits_for_another_to_finish(tmp_path, seats):
    computing, crowds, order, all_here = set(), [], [], threading.Barrier(3)

    def work(name):
        with Turns(tmp_path, seats).during_a_task() as take_turn:
            all_here.wait()
            for _ in range(40):
                take_turn()
                computing.add(name)
                time.sleep(0.01)
                crowds.append(len(computing))
                order.append(name)
                computing.remove(name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc"))
    assert max(crowds) == seats
    assert len(list(groupby(order))) > 6


def test_a_worker_goes_on_beside_one_that_is_stopped_and_does_not_wait_again(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", 0.1)
    with Turns(tmp_path, 1).during_a_task() as stopped, Turns(tmp_path, 1).during_a_task() as take_turn:
        stopped()
        take_turn()
        time.sleep(2 * turns.TURN)
        monkeypatch.setattr(Turns, "_locked", lambda *_: pytest.fail("it waited again"))
        take_turn()


@pytest.mark.parametrize(("threads", "seats"), [("1", 0), ("4", 4), ("9", 1), ("64", 1), ("", 1)])
def test_there_are_as_many_seats_as_workers_fit_on_the_cores(monkeypatch, threads, seats):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    assert len(own._seats if (own := Turns.of_this_process()) else []) == seats
