from hypothesis import given
from hypothesis import strategies as st

from fedcore.bus import subjects
from fedcore.bus.codec import encode
from fedcore.bus.streams import stored_steps
from fedcore.hub.cleanup import end, sweep
from tests.harness import RUN, asynchronous, eventually, federation
from tests.toys import Scale, double_until


@given(st.text(st.characters(codec="utf-8"), min_size=1))
def test_a_sites_name_can_be_read_back_from_its_subjects(site):
    assert subjects.site_of(subjects.token(site)) == site
    assert subjects.owner(subjects.reply(site, RUN, "a.1.b"))[:2] == (RUN, "a.1.b")
    assert subjects.owner(subjects.task(site, RUN, "a.1.b"))[:2] == (RUN, "a.1.b")


@asynchronous
async def test_the_janitor_removes_only_what_the_journal_proves_unwanted(each_server, tmp_path):
    async def held():
        await sweep(bed.hub)
        return sorted([(step.stream, step.scope) async for step in stored_steps(bed.hub.js)])

    async with federation(each_server, tmp_path, ["a"]) as bed:
        await double_until(bed.coordinator(), 4)
        blob = encode(Scale().zero())
        for scope in ("double.2.scale", "double.3.scale", "double.after-1", "double.after-3", "results"):
            await bed.hub.kept(RUN).put(scope, blob)
        for scope in ("double.2.scale", "double.3.scale"):
            await bed.hub.broadcast(RUN).put(scope, blob)
        wanted = ["double.3.scale", "double.after-2", "double.after-3", "results"]
        assert await held() == [("BROADCAST", "double.3.scale"), *(("KEPT", scope) for scope in wanted)]
        await end(bed.hub, RUN, None)
        assert await held() == [("KEPT", "results")]


@asynchronous
async def test_a_site_keeps_only_its_list_of_files_once_a_run_has_ended(nats_server, tmp_path, monkeypatch):
    def kept():
        return sorted(path.name for path in (tmp_path / "state/a" / RUN).iterdir())

    monkeypatch.setattr("fedcore.site.worker.TIDY_EVERY", 0.01)
    async with federation(nats_server, tmp_path, ["a"]) as bed:
        await double_until(bed.coordinator(), 16)
        assert kept() == ["manifest.json", "outbox"]
        assert len(list(tmp_path.glob("state/a/*/outbox/*"))) == 2  # the latest reply's index and arrays
        await end(bed.hub, RUN, None)
        await eventually(lambda: kept() == ["manifest.json"])
