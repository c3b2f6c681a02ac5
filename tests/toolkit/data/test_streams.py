from hypothesis import given
from hypothesis import strategies as st

from toolkit import Clock
from toolkit.data.streams import Stream

SHARDS = st.lists(st.integers(0, 6), min_size=1, max_size=4).filter(any)


def stream_of(lengths, window, opened=None):
    def read(shard):
        (opened if opened is not None else []).append(shard)
        return ((shard, row) for row in range(lengths[shard]))

    return Stream(read, len(lengths), [], window)


@given(SHARDS, st.integers(1, 9), st.integers(0, 99))
def test_every_row_comes_equally_often(lengths, window, seed):
    row_at = stream_of(lengths, window).rows_at(Clock(), seed)
    rows = [(shard, row) for shard, length in enumerate(lengths) for row in range(length)]
    assert sorted(map(row_at, range(window * len(rows)))) == sorted(rows * window)


@given(SHARDS, st.integers(1, 9), st.integers(0, 40), st.integers(-3, 30))
def test_a_resume_repeats_the_stream_however_far_it_was_read(lengths, window, stop, ahead):
    expected = list(map(stream_of(lengths, window).rows_at(Clock(), 0), range(stop + 20)))
    first, clock = stream_of(lengths, window), Clock()
    row_at = first.rows_at(clock, 0)
    for position in range(stop + ahead):
        row_at(position)
        clock.tick(position < stop)
    clock.tick(stop - clock.step)

    second = stream_of(lengths, window)
    second.load_state_dict(first.state_dict())
    assert list(map(second.rows_at(clock, 0), range(stop, stop + 20))) == expected[stop:]


def test_a_resume_reads_only_what_is_near():
    stream = stream_of([10] * 1000, 5, opened := [])
    stream.load_state_dict({"position": 10**9, "cursor": [10**5, 700, 5]})
    stream.rows_at(Clock(samples=10**9 + 2), 0)(10**9 + 2)
    assert len(opened) == 2
