"""A recurrent core that forgets at the start of each episode."""

from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn


class Memory(nn.Module):
    """A GRU or an LSTM. Its whole state is one tensor, `[environments, state_size]`."""

    def __init__(self, kind: str, features: int, size: int) -> None:
        super().__init__()
        self.narrow = nn.Sequential(nn.Linear(features, size), nn.Tanh())
        self.is_lstm = kind == "lstm"
        self.rnn = nn.LSTM(size, size) if self.is_lstm else nn.GRU(size, size)
        self.state_size = 2 * size if self.is_lstm else size
        for name, parameter in self.rnn.named_parameters():
            (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(parameter)

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the next state. For more than one step, `state` is returned unchanged."""
        features, kept = self.narrow(features), state * ~starts[0, :, None]
        if len(features) > 1:
            return self._replay(features, kept, starts), state
        # A cell is faster for one step, but would bypass the `forward` of any other class.
        if type(self.rnn) is nn.LSTM:
            hidden, cell = torch.lstm_cell(features[0], kept.chunk(2, -1), *self.rnn.parameters())
            return hidden[None], torch.cat([hidden, cell], -1)
        if type(self.rnn) is nn.GRU:
            hidden = torch.gru_cell(features[0], kept, *self.rnn.parameters())
            return hidden[None], hidden
        outputs, last = self._run_rnn(features, kept[None])
        return outputs, (torch.cat(last, -1) if self.is_lstm else last)[0]

    def _run_rnn(self, sequences: Tensor, state: Tensor) -> tuple[Tensor, Any]:
        parts = [part.contiguous() for part in state.split(self.rnn.hidden_size, -1)]
        return self.rnn(sequences, tuple(parts) if self.is_lstm else parts[0])

    def _replay(self, features: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Split into episodes and pad them, so one RNN call covers all. Synchronises the GPU."""
        steps = len(starts)
        cuts = torch.cat([torch.ones_like(starts[:1]), starts[1:]])
        cuts = rearrange(cuts, "time env -> (env time)")
        pieces = cuts.cumsum(0) - 1
        (firsts,) = cuts.nonzero(as_tuple=True)
        times = torch.arange(len(cuts), device=cuts.device) - firsts[pieces]

        padded = features.new_zeros(int(times.max()) + 1, len(firsts), features.shape[-1])
        padded[times, pieces] = rearrange(features, "time env size -> (env time) size")
        first = state.new_zeros(1, len(firsts), self.state_size)
        first[0, pieces[::steps]] = state
        outputs, _ = self._run_rnn(padded, first)
        return rearrange(outputs[times, pieces], "(env time) size -> time env size", time=steps)
