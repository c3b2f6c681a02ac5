"""`--accumulate auto`: more micro-batches after each time that memory runs out."""

import dataclasses
from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from toolkit import files
from toolkit.config.run_config import Config, RunConfig
from toolkit.console import logger
from toolkit.distributed import launching
from toolkit.unattended.supervisor import Retry

_CHOICE = "accumulate.json"


def with_chosen_accumulation(config: Config) -> Config:
    """Return `config` with the number of micro-batches that an earlier attempt has recorded."""
    path = config.folder / _CHOICE
    if not (config.auto_accumulate and path.is_file()):
        return config
    counts, recorded = _possible_counts(config), files.read_json(path)
    count = next((n for n in counts if n >= recorded), counts[-1] if counts else 1)
    return dataclasses.replace(config, accumulate=max(count, config.accumulate))


def retry_with_more(config: RunConfig) -> None:
    """Record at least twice the micro-batches and raise `Retry`, if the batch can be split so."""
    larger = [count for count in _possible_counts(config) if count > config.accumulate]
    if config.auto_accumulate and config.mode == "train" and larger:
        count = next((count for count in larger if count >= 2 * config.accumulate), larger[-1])
        files.write_json(config.folder / _CHOICE, count)
        raise Retry(f"the run is out of memory, and goes on with --accumulate {count}") from None


def warn_of_batch_norm(config: RunConfig, networks: Iterable[nn.Module]) -> None:
    """Say so if the chosen number of micro-batches has changed what batch norm computes."""
    layers = (layer for network in networks for layer in network.modules() if layer.training)
    if config.auto_accumulate and any(isinstance(layer, _BatchNorm) for layer in layers):
        logger.warning(
            f"batch norm now sees one of {config.accumulate} micro-batches at a time, so this is "
            "another experiment than with whole batches"
        )


def _possible_counts(config: RunConfig) -> list[int]:
    share = config.batch_size // launching.launched_processes()
    return [count for count in range(1, share + 1) if share % count == 0]
