"""The quick ways in which a column of numbers reaches the program give what the general ones do."""

import marshal
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from rankplane.contract.errors import RequestError
from rankplane.contract.ranker_pb2 import Value
from rankplane.engine.features.column import Column, from_arrow
from rankplane.engine.features.fields import Field, FieldReader, MayHaveList, Required, ScoreField
from rankplane.engine.features.kinds import Kind, ValueType
from rankplane.engine.steps.candidates import column_of

DECLARED = [
    None,
    *(ValueType(kind, listed) for kind in (Kind.INTEGER, Kind.FLOAT, Kind.TEXT) for listed in (False, True)),
    ValueType(Kind.FLOAT, single=True),
]
FIELDS = [
    *(Field("candidate", "x", declared, strict) for declared in DECLARED for strict in (False, True)),
    *(kind("candidate", "x") for kind in (ScoreField, Required, MayHaveList)),
]


# A length takes a second byte from 16 doubles or 32 floats, and a third from 2,048 or 4,096.
@pytest.mark.parametrize("count", [0, 1, 15, 16, 31, 32, 2047, 2048, 4095, 4096])
@pytest.mark.parametrize("kind", ["numbers", "doubles"])
def test_floats_are_read_from_their_bytes_beside_a_field_of_a_later_version(kind, count):
    value = Value(**{kind: {"values": np.arange(count) / 4}})
    getattr(value, kind).MergeFromString(b"\x78\x01")
    assert column_of(value).tolist() == list(getattr(value, kind).values)


@pytest.mark.parametrize("type_", [pa.int32(), pa.int64(), pa.float32(), pa.float64()])
def test_a_slice_of_numbers_keeps_its_nulls(type_):
    whole = pa.array([None if number % 3 == 0 else number for number in range(30)], type_)
    for part in (whole, whole[5:21], whole[1:3], whole[:0]):
        assert from_arrow(part).to_list() == part.to_pylist()


@pytest.mark.parametrize("field", FIELDS, ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_the_reader_hands_over_what_the_field_reads(field, dtype):
    fields = {"x": np.array([1, 0.1, -3, 2**40 + 1]).astype(dtype)}
    try:
        expected = field.read(fields, 4)
    except RequestError as error:
        expected = (str(error),)
    reader = FieldReader(lambda *_: {"candidate": fields}, is_once=False)
    reader.add(field)
    (given,) = reader(SimpleNamespace(context=None, results={}, memos={}), range(4))
    assert given.tobytes() == marshal.dumps([expected.packed() if type(expected) is Column else expected], 2)
