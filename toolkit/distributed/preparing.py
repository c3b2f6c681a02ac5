"""What `accelerator.prepare` leaves undone for a network on several processes."""

import torch
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.errors import require


def add_autocast(sharded: nn.Module, accelerator: Accelerator) -> None:
    """Give a sharded network the mixed precision and fp32 outputs that any other one gets."""
    if accelerator.native_amp:
        forward = convert_outputs_to_fp32(accelerator.autocast()(sharded.forward))
        sharded.forward = forward  # type: ignore[method-assign]


def follow_freezing(network: nn.Module, accelerator: Accelerator) -> None:
    """Share the gradients of layers that are thawed later. DDP alone would let them drift apart."""
    if not isinstance(network, DistributedDataParallel):
        # On GPUs, Accelerate does not wrap a wholly frozen network.
        if accelerator.num_processes > 1:
            network.register_forward_pre_hook(_require_frozen)
        return
    parameters = list(network.parameters())
    shared = [parameter.requires_grad for parameter in parameters]

    def rebuild_if_changed(ddp: DistributedDataParallel, _: object) -> None:
        trained = [parameter.requires_grad for parameter in parameters]
        if trained != shared and any(trained) and torch.is_grad_enabled():
            shared[:] = trained
            ddp.__setstate__(ddp.__getstate__())  # As after unpickling, DDP makes new buckets.
            if accelerator.ddp_handler:
                accelerator.ddp_handler.register_comm_hook(ddp)

    network.register_forward_pre_hook(rebuild_if_changed)


def _require_frozen(network: nn.Module, _: object) -> None:
    require(
        not (torch.is_grad_enabled() and any(one.requires_grad for one in network.parameters())),
        f"this {type(network).__name__} was wholly frozen when it was prepared, so the processes "
        "cannot share its gradients now. Freeze it after run.prepare",
    )
