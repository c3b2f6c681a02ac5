"""Undocumented library behaviour that the recipe relies on. An upgrade fails here by name."""

import pytest
import torch
from torch import nn


@pytest.mark.parametrize("name", ["gru_cell", "lstm_cell"])
def test_torchs_cell_function_takes_an_rnns_parameters_in_order(name):
    is_lstm = name == "lstm_cell"
    rnn = nn.LSTM(3, 4) if is_lstm else nn.GRU(3, 4)
    features, hidden = torch.randn(2, 3), torch.randn(2, 4)
    result = getattr(torch, name)(
        features, (hidden, hidden) if is_lstm else hidden, *rnn.parameters()
    )
    expected, _ = rnn(features[None], (hidden[None], hidden[None]) if is_lstm else hidden[None])
    torch.testing.assert_close(result[0] if is_lstm else result, expected[0])
