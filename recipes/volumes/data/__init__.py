"""From NIfTI files on disk to training crops."""

from recipes.volumes.extra import require_extra
from toolkit import exit_on_user_error

# The recipe's script reaches MONAI and nibabel through here first, before `launch` can speak.
with exit_on_user_error():
    require_extra()
