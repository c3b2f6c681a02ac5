import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolkit import Clock, Schedule


@given(st.lists(st.integers(0, 50), max_size=30), st.integers(1, 40))
def test_every_fires_exactly_when_a_tick_crosses_a_multiple(ticks, interval):
    clock = Clock()
    for tick in ticks:
        passed = range(clock.step + 1, clock.step + tick + 1)
        clock.tick(tick)
        assert clock.every(interval) == any(step % interval == 0 for step in passed)
        assert not clock.every(0)


def test_epochs_follow_the_samples_or_tock():
    counted, manual = Clock(batch_size=4, epoch_size=10), Clock(batch_size=4)
    for clock in (counted, manual):
        clock.tick(5)
    manual.tock()
    assert (counted.step, counted.samples, counted.epoch) == (5, 20, 2)
    assert manual.epoch == 1


def test_a_restored_clock_does_not_fire_again():
    clock, restored = Clock(), Clock()
    clock.tick(10)
    restored.load_state_dict(clock.state_dict())
    assert restored == clock
    assert (clock.every(10), restored.every(10)) == (True, False)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (Schedule(1, warmup=4), {0: 0.25, 3: 1, 99: 1}),
        (Schedule(2, warmup=20, decay="cosine", floor=0.1), {20: 2, 60: 1, 95: 0.2, 500: 0.2}),
        (Schedule(1, decay="linear"), {0: 1, 75: 0.25, 100: 0}),
        (Schedule(1, decay="step", every=10), {9: 1, 10: 0.5, 35: 0.125}),
    ],
)
def test_schedules(schedule, rates):
    assert {step: schedule(step, 100) for step in rates} == pytest.approx(rates)
