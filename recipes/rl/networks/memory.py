"""A recurrent core that forgets at the start of each episode."""

import warnings

import torch
from einops import rearrange
from torch import Tensor, nn

# The optimiser lays the weights out its own way, so cuDNN copies them. They are small.
warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous")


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
        """Outputs, and after a single step the next state. A replay leaves the state as it was."""
        features, kept = self.narrow(features), state * ~starts[0, :, None]
        if len(features) > 1:
            return self._replay(features, kept, starts), state
        weights = self.rnn.parameters()
        if self.is_lstm:
            hidden, cell = torch.lstm_cell(features[0], kept.chunk(2, -1), *weights)
            return hidden[None], torch.cat([hidden, cell], -1)
        hidden = torch.gru_cell(features[0], kept, *weights)
        return hidden[None], hidden

    def _replay(self, features: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Cut at every start and pad, so that one call covers all steps. Waits for the device."""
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
        parts = [part.contiguous() for part in first.split(self.rnn.hidden_size, -1)]
        outputs, _ = self.rnn(padded, tuple(parts) if self.is_lstm else parts[0])
        return rearrange(outputs[times, pieces], "(env time) size -> time env size", time=steps)
