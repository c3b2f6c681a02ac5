from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from toolkit import UserError
from toolkit.batching import Collator, split

Pair = namedtuple("Pair", "images labels")


def detection(samples):
    return tuple(zip(*samples, strict=True))


def stacked_images(samples):
    images, targets = detection(samples)
    return {"images": torch.stack(images), "boxes": [target["boxes"] + 0 for target in targets]}


def four_views(samples):
    images = torch.stack([image for image, _ in samples])
    return Pair([images + view for view in range(4)], torch.tensor(0.5))


@pytest.mark.parametrize("collate", [detection, stacked_images, four_views, list])
@given(st.integers(2, 3), st.integers(1, 2), st.data())
def test_each_part_is_what_its_samples_collate_to(collate, count, each, data):
    collator, size = Collator(collate, count, separately=False), count * each
    for _ in range(2):
        # Often as many boxes or channels as samples, which no single batch can tell apart.
        lengths = data.draw(st.lists(st.sampled_from([0, 1, size]), min_size=size, max_size=size))
        samples = [(torch.rand(size, 2), {"boxes": torch.rand(n, 4)}) for n in lengths]
        expected = [collate(samples[start : start + each]) for start in range(0, size, each)]
        torch.testing.assert_close(split(collator(samples), count), expected)


def test_lists_of_samples_are_found_in_a_batch_made_by_hand():
    boxes = [torch.rand(n, 4) for n in (2, 2, 4, 6)]
    _, second = split({"images": torch.rand(4, 3), "boxes": boxes, "scale": 2, "none": None}, 2)
    torch.testing.assert_close(second["boxes"], boxes[2:])
    assert (second["scale"], second["none"]) == (2, None)
    images = list(torch.rand(4, 3, 5))
    torch.testing.assert_close(split((images, boxes), 2)[0], [images[:2], boxes[:2]])


def test_the_default_collators_lists_are_fields():
    batch = default_collate([Pair([n, n + 1, n + 2, n + 3], str(n)) for n in range(4)])
    second = split(batch, 2)[1]
    assert [column.tolist() for column in second.images] == [[2, 3], [3, 4], [4, 5], [5, 6]]
    assert list(second.labels) == ["2", "3"]


def test_a_flattened_batch_names_the_fix():
    with pytest.raises(UserError, match=r"batch\['ids'\] has 1 rows.*per_micro_batch=True"):
        split({"ids": torch.zeros(1, 12)}, 2)
    rows = [torch.ones(n) for n in (1, 2, 3, 4)]
    assert list(map(len, split(Collator(torch.cat, 2, separately=True)(rows), 2))) == [3, 7]
