import pytest
from accelerate.utils import AutocastKwargs

from toolkit import RunConfig, UserError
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
