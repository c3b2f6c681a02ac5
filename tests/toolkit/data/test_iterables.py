import datasets
import pytest
import torch

from toolkit import Clock, Run, RunConfig, UserError, infinite_loader, load_config
from toolkit.data import DatasetStream


def streamed():
    return datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(num_shards=4)


def rows(path, samples, steps, **values):
    with Run(load_config(RunConfig, path=path, steps=steps, batch_size=4, **values)) as run:
        clock, seen = run.resume(), []
        for batch in run.batches(samples):
            seen += batch["x"].tolist()
            clock.tick()
            run.save_if_due()
    return seen


@pytest.mark.parametrize(
    "make",
    [
        streamed,
        lambda: streamed().shuffle(seed=1, buffer_size=5).map(lambda row: {"y": 0}),
        lambda: DatasetStream(streamed().with_format("torch"), window=3),
    ],
)
def test_a_resume_loses_and_repeats_nothing(make):
    straight = rows("straight", make(), 12)
    assert sorted(straight[:24]) == sorted(straight[24:]) == list(range(24))
    assert straight[:24] != straight[24:]
    assert rows("run", make(), 5) + rows("run", make(), 12, workers=1) == straight


def test_rows_that_were_skipped_stay_out():
    assert sorted(rows("run", streamed().skip(8).map(lambda row: row), 4)) == list(range(8, 24))


def test_a_row_by_row_pipeline_is_read_by_shard():
    """A canary for the names of datasets' private pipeline steps."""
    piped = streamed().map(lambda row: row).filter(bool).select_columns("x").with_format("torch")
    assert DatasetStream(piped)._shards == 4


def test_a_stream_that_does_not_repeat_is_refused():
    rows("run", streamed().shuffle(seed=1), 1)
    with pytest.raises(UserError, match=r"give its .shuffle\(\) a seed"):
        rows("run", streamed().shuffle(), 2)
    with pytest.raises(UserError, match="no length to count --epochs"):
        rows("other", streamed(), 1, epochs=1)


def test_evaluation_reads_a_stream_once():
    with Run(load_config(RunConfig)) as run:
        pairs = [
            (i, b["x"].tolist()) for i, b in run.evaluation_batches(streamed().take(3), None, 2)
        ]
    assert pairs == [([0, 1], [0, 1]), ([2], [2])]


class Endless(torch.utils.data.IterableDataset):
    def __len__(self):
        return 5

    def __iter__(self):
        yield {"x": 0}


def test_data_that_cannot_resume_is_refused_with_the_way_on():
    with pytest.raises(UserError, match="from_generator"):
        rows("run", Endless(), 1)
    with pytest.raises(UserError, match="pass its dataset"):
        rows("run", torch.utils.data.DataLoader(range(4)), 1)
    with pytest.raises(UserError, match=r"run\.batches"):
        infinite_loader(streamed(), Clock())
