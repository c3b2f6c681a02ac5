from unittest.mock import Mock

from accelerate import tracking

from toolkit import RunConfig
from toolkit.config.loading import LAUNCH_KEYS
from toolkit.logs.trackers import Trackers


def test_mlflow_gets_only_keys_that_it_accepts_and_none_of_the_launchs(monkeypatch, tmp_path):
    tracker = Mock(**{"tracker.info.run_id": "id"})
    tracker.name = "mlflow"
    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "mlflow", lambda *_, **__: tracker)
    monkeypatch.setattr(tracking, "is_mlflow_available", lambda: True)
    trackers = Trackers()
    trackers.start(RunConfig(path=str(tmp_path), log_with=["mlflow"]))
    trackers.log({"val/dice/kidney (left)": 0.5, "val/dice/épine": 0.25}, 1)
    tracker.log.assert_called_once_with(
        {"val/dice/kidney _left_": 0.5, "val/dice/épine": 0.25}, step=1
    )
    (stored,) = tracker.store_init_configuration.call_args.args
    assert "seed" in stored and stored.keys().isdisjoint(LAUNCH_KEYS)
