"""A config written before `RunConfig` gained a setting keeps working."""

from dataclasses import dataclass, field, fields
from typing import ClassVar

import pytest
import yaml

from toolkit import RunConfig, UserError, load_config
from toolkit.config.added_settings import ADDED_SETTINGS, shared_setting
from toolkit.config.loading import to_yaml

RELEASED = [setting.default for setting in fields(RunConfig) if not setting.kw_only]


@dataclass
class Older(RunConfig):
    width: int = 1
    graphs: list[str] = field(default_factory=list)
    epochs: int = 0


@dataclass
class Child(Older):
    depth: int = 2
    timeout_minutes: int = 0


def test_the_defaults_are_those_of_the_fields():
    assert {key.name: key.default for key in fields(RunConfig) if key.kw_only} == ADDED_SETTINGS


def test_a_field_keeps_its_place_and_its_meaning():
    config = Child(*RELEASED, 5, ["cora"], 7, 3, 9)
    values = config.width, config.graphs, config.epochs, config.depth, config.timeout_minutes
    assert values == (5, ["cora"], 7, 3, 9)
    assert {name: shared_setting(config, name) for name in ADDED_SETTINGS} == ADDED_SETTINGS
    loaded = load_config(Child, graphs="[a]", sync_batch_norm="false")
    assert (loaded.graphs, loaded.epochs) == (["a"], 0)
    assert shared_setting(loaded, "sync_batch_norm") is False


def test_properties_constants_and_mixins_keep_their_names():
    @dataclass
    class Mixin:
        timeout_minutes: int = 3

    @dataclass
    class Config(RunConfig, Mixin):
        graphs = "cora"

        @property
        def epochs(self):
            return self.steps // 10

    config = load_config(Config, steps=50)
    assert (config.epochs, config.graphs, config.timeout_minutes) == (5, "cora", 3)
    assert shared_setting(config, "epochs") is None


def test_an_alias_keeps_its_name():
    @dataclass
    class Config(RunConfig):
        key_aliases: ClassVar = {"epochs": "steps"}

    assert load_config(Config, epochs=7).steps == 7


def test_unused_settings_are_not_saved():
    saved = yaml.safe_load(to_yaml(Older(sync_batch_norm=False)))
    assert ADDED_SETTINGS.keys() - saved.keys() == {"timeout_minutes"}


def test_no_epochs_are_refused():
    with pytest.raises(UserError, match="epochs must be more than 0"):
        load_config(RunConfig, epochs=0)
