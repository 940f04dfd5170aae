import random
import subprocess
import sys

import pytest

from fedcore.bus import subjects
from fedcore.bus.codec import encode, pack
from fedcore.bus.messages import VERSION_HEADER, Reply, SiteStatus, own_version
from tests.harness import RUN, asynchronous, eventually, federation
from tests.needs import REPOSITORY
from tests.privacy.fuzz import REF, TASK, bombs, damaged
from tests.privacy.hubs import BOTH, deployed
from tests.toys import Scale

MESSAGE = 2**20 - 2**13  # about the most that the broker takes


def test_damaged_and_swollen_messages_are_refused_within_a_cap_on_memory_and_time():
    done = subprocess.run([sys.executable, "-m", "tests.privacy.fuzz"], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    refused, read = map(int, done.stdout.split())
    assert refused > 5 * read > 0  # some damage leaves another sound message


@pytest.mark.usefixtures("_quick_redelivery")
@asynchronous
async def test_a_worker_outlives_whatever_is_in_its_queue(nats_server, tmp_path, monkeypatch):
    monkeypatch.setattr("fedcore.site.worker.FETCHES", 1)
    async with federation(nats_server, tmp_path, ["a"], started=[]) as bed:
        await bed.start("a", policy=deployed(*BOTH, leastGroup=1))
        chance, parameters = random.Random(0), pack(Scale(faults={"b": "nan"}))
        sound = TASK.model_copy(
            update={"run": "f00", "parameters": await bed.hub.broadcast("f00").put("s", encode(Scale()))}
        )
        huge = sound.model_copy(
            update={"step": "huge", "parameters": REF.model_copy(update={"sizes": {"0" * 64: 2**60}})}
        )
        queue = [pack(huge), *(bomb for bomb in bombs(MESSAGE // 2) if len(bomb) < MESSAGE)]
        for _ in range(100):
            odd = sound.parameters.model_copy(update={"body": damaged(parameters, chance)})
            queue += [damaged(pack(sound), chance), pack(sound.model_copy(update={"parameters": odd}))]
        for number, content in enumerate(queue):
            subject = subjects.task("a", "f00", f"s{number}")
            await bed.hub.js.put(subject, content, headers={VERSION_HEADER: own_version()})
        assert (await bed.coordinator().sum("after", Scale())).values[0] == 1
        assert "allows tasks of 4 GB" in bed.sent_by("a")[0].message
        assert sum(one.kind == "error" for one in bed.sent_by("a")) > 50


@asynchronous
async def test_a_round_outlives_whatever_a_site_says(nats_server, tmp_path):
    async with federation(nats_server, tmp_path, ["a", "b"], started=["a"]) as bed:
        link, chance, fed = await bed.link_of("b"), random.Random(0), bed.coordinator(quorum=1)
        reply = pack(Scale().zero().model_copy(update={"values": Scale().zero().values[:3]}))
        swollen = [bomb for bomb in bombs(MESSAGE // 2) if len(bomb) < MESSAGE]
        for number in range(60):
            ref = REF.model_copy(update={"scope": (step := f"s{number}"), "body": damaged(reply, chance), "sizes": {}})
            said = [pack(Reply(outcome=ref)), damaged(pack(Reply(outcome=ref)), chance)][number % 2]
            await link.put(subjects.reply("b", RUN, step), swollen[number] if number < len(swollen) else said)
            heartbeat = damaged(pack(SiteStatus(site="b")), chance)
            await link.connection.send(subjects.site_status("b"), heartbeat, headers={VERSION_HEADER: own_version()})
            assert (await fed.sum(step, Scale())).values[0] == 1
            assert list((await fed.participation(step)).rejected) == ["b"]
        await eventually(lambda: "b" in bed.presence.sites())
        assert bed.run.status(0).sites["b"]
