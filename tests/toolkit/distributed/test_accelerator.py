from contextlib import suppress
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import AutocastKwargs

from tests.harness import in_processes
from toolkit import RunConfig, UserError, exit_on_user_error
from toolkit.distributed import accelerator
from toolkit.distributed.accelerator import make_accelerator


@pytest.fixture(autouse=True)
def private_accelerate_state(monkeypatch):
    monkeypatch.setattr(accelerator.AcceleratorState, "_shared_state", {})


def test_options_win_over_ours_and_leave_the_rest():
    options = {"mixed_precision": "bf16", "kwargs_handlers": [AutocastKwargs(enabled=False)]}
    made = make_accelerator(RunConfig(accumulate=2), options, {"find_unused_parameters": False})
    assert (made.mixed_precision, made.gradient_accumulation_steps) == ("bf16", 2)
    assert not made.autocast_handler.enabled
    assert not made.ddp_handler.find_unused_parameters
    assert not made.ddp_handler.broadcast_buffers


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed, which is not supported"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "Megatron_LM, which is not supported"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "1"}, "FSDP1"),
        ({"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}, "nothing would be sharded"),
    ],
)
def test_sharding_that_would_not_work_is_refused(environment, message, monkeypatch):
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(UserError, match=message):
        make_accelerator(RunConfig())


def timeout_and_exits():
    make_accelerator(RunConfig(timeout_minutes=7))
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    dist.get_backend, dist.destroy_process_group = lambda: "nccl", Mock()
    accelerator._leave_process_group()
    after_success = dist.destroy_process_group.call_count
    with suppress(SystemExit), exit_on_user_error():
        raise KeyboardInterrupt
    accelerator._leave_process_group()
    return timeout, after_success, dist.destroy_process_group.call_count


def test_the_timeout_is_the_runs_and_a_failed_process_does_not_wait_for_nccl():
    assert in_processes(2, timeout_and_exits).succeeded().values[0] == (timedelta(minutes=7), 1, 1)
