import numpy as np
from oracle import noise
from samples import record_compiles

import mnnjax
from mnnjax import GraphBuilder
from mnnjax.frontend import schema as s


def slicer(end_from_data=False):
    b = GraphBuilder()
    x, begin = b.input("x", (100,)), b.input("begin", (1,), np.int32)
    ends = b.input("ends", (100 if end_from_data else 1,), np.int32)
    end = b.op("Reduction", ends, params=s.Reduction(operation=s.Reduce.MAXIMUM, keep_dims=True))
    part = b.op("StridedSlice", x, begin, end, params=s.StridedSlice(from_type=1))
    return mnnjax.Model(b.build(b.binary("MUL", part, b.input("gain", (1,)))))


def check(model, begin, end, gain=1):
    ends = np.full(model.inputs["ends"].shape, end)
    got = model(noise(100), np.array([begin]), ends, np.float32([gain]))
    np.testing.assert_array_equal(got, noise(100)[begin:end] * gain)


def test_all_values_that_decide_a_shape_are_pinned_and_no_others():
    model = slicer()
    with record_compiles() as compiles:
        for begin, end, gain in [(1, 5, 1), (1, 7, 1), (2, 5, 1), (1, 5, 2), (1, 7, 3)]:
            check(model, begin, end, gain)
    assert [call.args[0].fallback_subgraph for call in compiles.call_args_list] == [None] * 3


def test_an_input_is_not_pinned_where_that_would_not_help():
    model = slicer(end_from_data=True)
    with record_compiles() as compiles:
        for begin in range(3):
            check(model, begin, 9)
    assert compiles.call_count == 1


def test_a_value_that_keeps_changing_stops_compiling():
    model = slicer()
    with record_compiles() as compiles:
        for end in range(50):
            check(model, 0, end)
    assert compiles.call_count == 9
