import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedcore.bus.codec import encode
from fedcore.bus.messages import Setbacks
from fedcore.site.outbox import Answer, Outbox

ARRAYS = {"small": np.arange(3), "large": np.arange(40.0), "larger": np.arange(50.0)}
REPLY = Answer(encode(ARRAYS, large=100), Setbacks(lost=["Personal"], repeats=1))


def test_the_latest_reply_comes_back_as_it_was_and_replaces_the_one_before(tmp_path):
    (outbox := Outbox(tmp_path)).replace(7, "earlier", Answer(encode(1)))
    outbox.replace(12, "asked", REPLY)
    assert outbox.find(12, "asked") == REPLY
    assert outbox.find(7, "earlier") is outbox.find(12, "otherwise") is None
    assert [outbox.has_one_after(order) for order in (9, 12)] == [True, False]


@given(share=st.floats(0, 0.999), has_its_length=st.booleans(), part=st.sampled_from(["index", "arrays"]))
def test_a_reply_that_was_not_written_to_its_end_is_not_found(tmp_path_factory, share, has_its_length, part):
    (outbox := Outbox(folder := tmp_path_factory.mktemp("run"))).replace(1, "asked", REPLY)
    whole = (file := folder / f"outbox/1-asked.{part}").read_bytes()
    file.write_bytes(whole[: int(share * len(whole))].ljust(len(whole) * has_its_length, b"\0"))
    assert outbox.find(1, "asked") is None
