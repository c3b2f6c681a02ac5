"""A run before its loop: its settings, folder, devices and prepared networks."""

import dataclasses
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Self

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn

from toolkit import files, pitfalls
from toolkit.checkpoint import run_folder
from toolkit.checkpoint.discovery import checkpoints_in_run
from toolkit.checkpoint.initial_weights import load_initial_weights
from toolkit.checkpoint.shards import has_shards
from toolkit.config.added_settings import shared_setting
from toolkit.config.loading import CONFIG_FILE, to_yaml
from toolkit.config.run_config import Config
from toolkit.config.settings import check_settings
from toolkit.console import logger
from toolkit.data.sampling import local_offsets
from toolkit.data.seeding import seed_globals
from toolkit.distributed import processes
from toolkit.distributed.accelerator import accelerate_state, make_accelerator, set_accelerate_state
from toolkit.distributed.batch_norm import synchronise_batch_norms
from toolkit.distributed.devices import default_workers, describe_devices
from toolkit.errors import require
from toolkit.opening import open_run
from toolkit.performance.kernels import configure_kernels, fuse_attention
from toolkit.performance.options import Performance
from toolkit.stopping import time_limit_from


class RunContext(Generic[Config]):
    """The half of `Run` that knows nothing of steps. `Run` describes the arguments."""

    def __init__(
        self,
        config: Config,
        data: Mapping[str, str] | None,
        epoch_size: int | None,
        accelerator_options: Mapping[str, Any] | None,
        ddp_options: Mapping[str, Any] | None,
    ) -> None:
        check_settings(config)
        self._trains = config.mode == "train"
        # Epochs are saved as steps, so that a later launch may give either.
        self._epochs = shared_setting(config, "epochs") if self._trains else None
        self.config = dataclasses.replace(config, epochs=None) if self._epochs else config
        self.folder = config.folder
        self._cleanup = ExitStack()
        # On exit, restore Accelerate's global state: an enclosing run's, or none in a notebook.
        self._cleanup.callback(set_accelerate_state, accelerate_state())
        self.accelerator = make_accelerator(config, accelerator_options, ddp_options)
        self.device: torch.device = self.accelerator.device
        self.checkpoint: Path | None = None
        """The checkpoint whose weights were last loaded or saved."""
        self._data = dict(data or {})
        self._schedulers: list[AcceleratedScheduler] = []
        self._handles_init = False
        if epoch_size is not None:
            self._count_epochs(epoch_size)

    def __enter__(self) -> Self:
        with self._cleanup as cleanup:
            cleanup.enter_context(time_limit_from(time.time()))
            processes.on_main_process(lambda: pitfalls.check_other_data(self.config, self._data))
            leaves_schedule_open = self._epochs and not self.config.schedule_steps
            self.config, self.checkpoint = open_run(self.config, self._data, cleanup)
            if leaves_schedule_open and not self.checkpoint:
                self._change_config(schedule_steps=None)
            vars(self).pop("performance", None)  # It depends on the settings just filled in.
            how = f"threads: {self.config.threads} each; {self.performance.precision}"
            logger.info(f"{describe_devices(self.device)} ({how})")
            configure_kernels(self.config)
            if not run_folder.is_stage(self.folder):
                cleanup.callback(fuse_attention, True)
            seed_globals(self.config.seed, "initial weights", device=self.device)
            self._cleanup = cleanup.pop_all()
        return self

    @property
    def is_fresh(self) -> bool:
        """Whether no checkpoint will supply the weights, so that `init` and the like apply."""
        self._handles_init = True
        if self._trains:
            return self.checkpoint is None
        return not self.config.resume and not checkpoints_in_run(self.folder)

    @property
    def schedule_steps(self) -> int:
        """The length of the learning-rate schedule, which the run's first launch fixed."""
        require(self.config.schedule_steps or not self._epochs, pitfalls.UNKNOWN_EPOCH)
        return self.config.schedule_steps or self.config.steps

    @property
    def workers(self) -> int:
        """Loader workers for this process: `config.workers`, or the default for the device."""
        workers = self.config.workers
        return default_workers(self.device) if workers is None else workers

    @cached_property
    def performance(self) -> Performance:
        """The fast forms that suit this run's device and settings."""
        precision = self.accelerator.mixed_precision.replace("no", "fp32")
        return Performance.for_run(self.config, self.device, precision)

    @property
    def tuning(self) -> Performance:
        """An alias of `performance`."""
        return self.performance

    @property
    def offsets(self) -> list[int]:
        """Where this process's samples lie in each global batch, in rising order."""
        batch_size, accumulate = self.config.batch_size, self.config.accumulate
        return local_offsets(batch_size, accumulate, processes.rank(), processes.world_size())

    def load_init(self, **networks: nn.Module) -> None:
        """Before `prepare`: give a fresh run's networks the weights that `config.init` names.

        Args:
            **networks: Under the names that a checkpoint has for them. A lone weights file is
                loaded whatever the name.
        """
        if self.is_fresh and self.config.init:
            load_initial_weights(self.config.init, networks)

    def prepare(self, *objects: Any) -> Any:
        """`accelerator.prepare`, with Adam fused and batch norm synchronised across processes.

        Args:
            *objects: Networks, optimisers and LR schedulers. They come back prepared, in the same
                order. A scheduler advances once for each call of its `step`.
        """
        syncs = self.accelerator.num_processes > 1 and shared_setting(
            self.config, "sync_batch_norm"
        )
        for item in objects:
            if isinstance(item, torch.optim.Optimizer):
                self.performance.fuse(item)
            elif isinstance(item, nn.Module) and syncs:
                synchronise_batch_norms(item)
        # A network that `fully_shard` has been applied to shares its own gradients.
        wanted = [None if has_shards(item) else item for item in objects]
        prepared = self.accelerator.prepare(*wanted, None)
        results = [
            item if new is None else new for item, new in zip(objects, prepared, strict=False)
        ]
        for item in results:
            if isinstance(item, AcceleratedScheduler):
                require(self.config.schedule_steps or not self._epochs, pitfalls.UNKNOWN_EPOCH)
                item.split_batches = True  # Or Accelerate would step it once for each process.
                self._schedulers.append(item)
        return tuple(results) if len(results) > 1 else results[0]

    def _count_epochs(self, epoch_size: int) -> None:
        if self._epochs:
            steps = math.ceil(round(self._epochs * epoch_size / self.config.batch_size, 6))
            logger.info(f"{self._epochs:g} epochs of {epoch_size:,} samples are {steps:,} steps")
            self.config, self._epochs = dataclasses.replace(self.config, steps=steps), None

    def _change_config(self, **values: Any) -> None:
        self.config = dataclasses.replace(self.config, **values)
        path, text = self.folder / CONFIG_FILE, to_yaml(self.config)
        processes.on_main_process(lambda: files.write_text(path, text))
