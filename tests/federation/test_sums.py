import math
from typing import Annotated

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.bus.codec import MalformedError
from fedcore.core.values import Array, Value
from fedcore.protocol.sums import Bounds, Sum, check


class Reply(Value):
    parts: dict[str, Array]
    count: Annotated[int, Bounds(low=1)]


def reply(values=(0, 0), count=1, dtype=np.float32, name="w"):
    return Reply(parts={name: np.array(values, dtype)}, count=count)


NUMBER = st.floats(-1e6, 1e6, width=32)


@given(st.lists(st.tuples(st.tuples(NUMBER, NUMBER), st.integers(1, 2**40)), max_size=30))
def test_a_sum_is_the_exact_sum_rounded_once(rows):
    running = Sum(reply(count=0))
    for values, count in rows:
        running.add(reply(values, count))
    total = running.total()
    exact = [math.fsum(values[column] for values, _ in rows) for column in (0, 1)]
    np.testing.assert_allclose(total.parts["w"], exact, rtol=2**-24, atol=1e-7)
    assert (total.parts["w"].dtype, total.count) == (np.float32, sum(count for _, count in rows))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (reply((np.nan, 0)), "NaN"),
        (reply((np.inf, 0)), "infinity"),
        (reply((0,)), r"\(1,\), not float32 \(2,\)"),
        (reply(dtype=np.float64), "float64"),
        (reply(count=0), "count lies outside"),
        (reply(name="other"), "not asked for"),
        (Reply(parts={}, count=1), "absent"),
    ],
)
def test_a_reply_must_be_what_its_task_declared(bad, reason):
    check(reply(), reply(count=0))
    with pytest.raises(MalformedError, match=reason):
        check(bad, reply(count=0))
