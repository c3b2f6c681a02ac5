import importlib
import inspect
import re

import pytest

PACKAGES = (
    "",
    ".config",
    ".data",
    ".checkpoint",
    ".distributed",
    ".logs",
    ".performance",
    ".speed",
)


@pytest.mark.parametrize("suffix", PACKAGES)
def test_each_exported_function_explains_its_arguments(suffix):
    package = importlib.import_module(f"toolkit{suffix}")
    exported = {name: getattr(package, name) for name in package.__all__}
    functions = {name: value for name, value in exported.items() if inspect.isfunction(value)}
    unexplained = [
        f"{name}({argument})"
        for name, function in functions.items()
        for argument in inspect.signature(function).parameters
        if argument != "_" and not re.search(rf"\b{argument}\b", function.__doc__ or "")
    ]
    assert functions
    assert unexplained == []
