"""Reading scans, and turning them into training crops."""

from importlib.util import find_spec

from toolkit import exit_on_user_error, require

# The script and the commands import this package before anything that needs these libraries,
# so a missing extra gives one message instead of an ImportError.
with exit_on_user_error():
    require(
        all(map(find_spec, ("monai", "nibabel", "SimpleITK"))),
        "3-D scans need the `segmentation` extra: pip install '.[segmentation]'",
    )
