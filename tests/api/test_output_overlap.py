"""The check that outputs overlap nothing: its verdicts, and how its work grows."""

import cProfile
import itertools
import pstats

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hybrid_fp4 as fp4
from hybrid_fp4.api.overlap import check_no_overlap

BUFFER = torch.zeros(512, dtype=torch.float16)


def views(pitches):
    def view(rows, width, pitch, offset):
        return BUFFER.as_strided((rows, width), (pitch, 1), offset)

    return st.builds(view, st.integers(0, 4), st.integers(1, 5), pitches, st.integers(0, 90))


def share_memory(outputs, inputs):
    def elements(view):
        places = torch.arange(len(BUFFER))
        return set(
            places.as_strided(view.shape, view.stride(), view.storage_offset()).ravel().tolist()
        )

    pairs = [*itertools.combinations(outputs, 2), *itertools.product(outputs, inputs)]
    return any(elements(left) & elements(right) for left, right in pairs)


def is_refused(outputs, inputs):
    try:
        check_no_overlap(outputs, inputs, str)
    except ValueError:
        return True
    return False


@settings(max_examples=400)
@given(
    st.lists(views(st.just(19)), min_size=1, max_size=4), st.lists(views(st.just(19)), max_size=4)
)
def test_blocks_of_one_matrix_are_refused_just_if_they_share_memory(outputs, inputs):
    assert is_refused(outputs, inputs) == share_memory(outputs, inputs)


@settings(max_examples=400)
@given(
    st.lists(views(st.sampled_from([5, 16, 19])), min_size=1, max_size=3),
    st.lists(views(st.sampled_from([0, 2, 16, 19])), max_size=3),
)
def test_shared_memory_is_refused_at_any_pitch(outputs, inputs):
    assert is_refused(outputs, inputs) or not share_memory(outputs, inputs)


def columns(groups):
    """Activations and outputs that alternate across one buffer."""
    parts = torch.randn(3, 32 * groups).half().split(16, 1)
    return list(parts[0::2]), list(parts[1::2])


def test_the_work_grows_with_the_groups_and_no_faster():
    def calls(groups):
        inputs, outputs = columns(groups)
        with cProfile.Profile() as profile:
            check_no_overlap(outputs, inputs, str)
        return pstats.Stats(profile).total_calls

    assert calls(1024) < 9 * calls(128)


def test_one_clash_among_many_columns_is_named():
    (a, out), w = columns(300), fp4.quantize(torch.randn(16, 16))
    wanted = fp4.grouped_gemm(a, [w] * 300)
    assert all(map(torch.equal, fp4.grouped_gemm(a, [w] * 300, out=out), wanted))
    out[17] = a[250]
    with pytest.raises(ValueError, match=r"out\[17\] must not overlap a\[250\]"):
        fp4.grouped_gemm(a, [w] * 300, out=out)
