"""What CUDA and MPS do differently from a CPU, imitated on one."""

from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import torch

from recipes.inpainting import performance
from recipes.inpainting.networks.layers import FourierUnit, _irfft2
from recipes.inpainting.structure.maps import _hysteresis
from tests.inpainting import tiny
from toolkit.performance import Performance

CPU = torch.device("cpu")


@pytest.mark.parametrize("width", [1, 6, 7])
def test_the_inverse_transform_gets_only_spectra_that_cufft_defines(width, monkeypatch):
    waves = torch.randn(2, 5, width // 2 + 1, dtype=torch.complex64)
    expected = torch.fft.irfft2(waves, (5, width), norm="ortho")
    torch.testing.assert_close(_irfft2(waves, width), expected)

    monkeypatch.setattr(torch.fft, "irfft", inverse := Mock(wraps=torch.fft.irfft))
    FourierUnit(2)(torch.randn(2, 2, 5, width))
    given = inverse.call_args.args[0]
    torch.testing.assert_close(torch.fft.rfft(torch.fft.irfft(given, width)), given)


def test_edges_are_traced_on_the_cpu_for_a_mac():
    weak, strong = torch.tensor([[[1, 1, 0, 1]], [[1, 0, 0, 0]]]).bool()[:, None]
    on_mac = (SimpleNamespace(is_mps=True, cpu=one.cpu, device=CPU) for one in (weak, strong))
    assert _hysteresis(*on_mac).tolist() == [[[True, True, False, False]]]


@pytest.mark.parametrize("syncs", [False, True])
def test_the_perceptual_network_follows_the_flag_for_batch_norm(syncs, monkeypatch):
    monkeypatch.setattr(performance, "distributed", distributed := Mock())
    config = tiny.tiny_config(sync_batch_norm=syncs)
    config.losses.perceptual_batch_statistics = True
    run = SimpleNamespace(config=config, device=CPU, performance=Performance(CPU))
    performance.optimize(torch.nn.Identity(), None, None, MagicMock(), Mock(), run)
    assert distributed.synchronise_batch_norms.called == syncs
