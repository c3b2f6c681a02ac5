"""From scans on disk to training crops."""

from importlib.util import find_spec

from toolkit import exit_on_user_error, require

# The script and the commands import this package before anything that needs MONAI or nibabel,
# so a missing extra gives one message instead of an ImportError.
with exit_on_user_error():
    require(
        find_spec("monai") and find_spec("nibabel"),
        "3-D scans need the `segmentation` extra: pip install '.[segmentation]'",
    )
