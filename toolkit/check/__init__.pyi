from .command import DEFAULT_STEPS as DEFAULT_STEPS
from .command import check_script as check_script
