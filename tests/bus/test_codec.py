import re
from typing import Annotated

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedcore.bus.codec import Encoded, MalformedError, decode, encode, pack, unpack
from fedcore.bus.subjects import token
from fedcore.core.values import Array, IfSet, Value


class Sample(Value):
    name: str
    tensors: dict[str, Array]


NUMBERS = (
    arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()
)
ARRAYS = arrays.arrays(NUMBERS, arrays.array_shapes(min_dims=0, min_side=0))


@given(st.text(), ARRAYS, st.sampled_from([0, 16, 2**20]))
def test_arrays_of_any_type_order_and_shape_come_back_equal(name, array, large):
    back = decode(Sample, encode(Sample(name=name, tensors={"a": array, "turned": array.T}), large))
    assert back.name == name
    for sent, received in zip((array, array.T), back.tensors.values(), strict=True):
        np.testing.assert_array_equal(received, sent.astype(sent.dtype.newbyteorder("<")), strict=True)


def test_tensors_are_raw_little_endian_buffers():
    assert b"\x02\x01\x04\x03" in pack(np.array([0x0102, 0x0304], ">i2"))


@given(st.data())
def test_a_damaged_message_is_refused_or_still_well_formed(data):
    content = bytearray(pack(Sample(name="n", tensors={"a": np.arange(3.0)})))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        outcome = unpack(Sample, bytes(content[: data.draw(st.just(len(content)) | st.integers(0, len(content)))]))
    except MalformedError as error:
        outcome = error
    assert isinstance(outcome, Sample | MalformedError)


@pytest.mark.parametrize(
    "array", [["|O", [1], bytes(8)], ["<f4", [3], bytes(8)], ["<f4", [-1, -1], bytes(4)], ["<f4", [1], "f" * 64]]
)
def test_an_array_must_be_numbers_that_fill_its_shape(array):
    body = msgpack.packb([1, {"name": "n", "tensors": {"a": msgpack.ExtType(1, msgpack.packb(array))}}])
    with pytest.raises(MalformedError):
        decode(Sample, Encoded(body))


def test_another_format_is_named():
    with pytest.raises(MalformedError, match="format 2, not 1"):
        unpack(Sample, msgpack.packb([2, {}]))


@given(st.text(min_size=1))
def test_a_sites_token_is_plain_and_stands_for_one_name(name):
    assert re.fullmatch(r"[a-z0-9_-]+", token(name))
    assert re.sub(rb"_(..)", lambda found: bytes.fromhex(found[1].decode()), token(name).encode()).decode() == name


def test_a_field_that_is_sent_only_if_set_leaves_other_values_as_they_were():
    class Before(Value):
        size: int = 0

    class After(Before):
        extra: Annotated[list[int] | None, IfSet] = None

    assert pack(After()) == pack(Before())
    assert unpack(After, pack(After(extra=[]))).extra == []
