"""The docs' commands, names and links are those of the code."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from recipes import cli
from tests.harness import ROOT
from toolkit import split_launch_flags
from toolkit.cli import parse_config
from toolkit.config.flags import split_sweeps

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md"]
TEXT = "\n".join(page.read_text() for page in MANUAL)
BLOCKS = "\n".join(re.findall(r"```(?:bash|console)\n(.*?)```", TEXT, re.DOTALL))
LINES = BLOCKS.replace("\\\n", " ")
SCRIPT = r"((?:recipes|examples)/(?!speed_test)\w+)\.py\b(.*)"
# These name a file of the user's, or are the original programs' command lines.
NOT_OURS = r"\.yml|--config_file|--data_path|--GPU_ids"
TRAININGS = sorted({one for one in re.findall(SCRIPT, LINES) if not re.search(NOT_OURS, one[1])})
COMMANDS = sorted(set(re.findall(r"^(?:\$ )?steadyloop (.*)", LINES, re.MULTILINE)))


@pytest.mark.parametrize(("script", "flags"), TRAININGS)
def test_a_training_command_sets_what_it_says(script, flags):
    _, words = split_sweeps(split_launch_flags(shlex.split(flags, comments=True))[1])
    if "-r" in words:  # Its checkpoint does not exist here.
        del words[words.index("-r") : words.index("-r") + 2]
    config = parse_config(importlib.import_module(script.replace("/", ".")).Config, words)
    for flag, key in (("-c", "config"), ("--data", "data"), ("--init", "init"), ("-m", "mode")):
        if flag in words:
            assert getattr(config, key) == words[words.index(flag) + 1]
    assert config.folder.parts


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_understood(command):
    assert callable(cli.build_parser().parse_args(shlex.split(command, comments=True)).run)


def test_the_imports_work():
    imports = re.findall(r"^from ((?:toolkit|recipes)\S*) import (.+)", TEXT, re.MULTILINE)
    assert imports
    for module, names in imports:
        loaded = importlib.import_module(module)
        assert [name for name in names.split(", ") if not hasattr(loaded, name)] == []


@pytest.mark.parametrize(
    "stub", sorted(ROOT.glob("toolkit/**/__init__.pyi")), ids=lambda path: path.parent.name
)
def test_every_export_is_documented(stub):
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", TEXT, re.DOTALL))
    exports = re.findall(r" as (\w+)", stub.read_text())
    assert [name for name in exports if not re.search(rf"\b{name}\b", code)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = Path(page.parent, name) if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
