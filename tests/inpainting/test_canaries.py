"""Private parts of other libraries that this domain uses. An upgrade may change them."""

import datasets
import pytest
from torch import nn

from recipes.inpainting.networks.layers import has_hooks


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_torch_keeps_a_modules_hooks_in_its_private_dicts(kind):
    layer = nn.Identity()
    assert not has_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert has_hooks(layer)


def test_iterable_dataset_has_resolve_features():
    table = datasets.IterableDataset.from_generator(lambda: iter([{"image": b"x"}]))
    assert table.features is None
    assert list(table._resolve_features().features) == ["image"]


def test_datasets_has_xopen(tmp_path):
    (tmp_path / "file").write_bytes(b"x")
    with datasets.utils.file_utils.xopen(str(tmp_path / "file"), "rb") as file:
        assert file.read() == b"x"
