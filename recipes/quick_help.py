"""Each recipe imports this first, so that its `--help` answers before torch has loaded."""

import pkgutil
import sys
from pathlib import Path

from toolkit.config import parse_flags

_CONFIGS = {
    "ftr": "recipes.inpainting.config:FtrConfig",
    "tsr": "recipes.inpainting.config:TsrConfig",
    "ssu": "recipes.inpainting.config:SsuConfig",
    "tracker": "recipes.tracking.config:Config",
    "policy": "recipes.rl.config:Config",
    "segmentation": "recipes.volumes.config:Config",
}
_script = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
# An edited copy of a recipe may have other settings, so it is left to answer for itself.
_is_ours = _script.parent == Path(__file__).resolve().parent and _script.stem in _CONFIGS
if _is_ours and {"-h", "--help"} & set(sys.argv[1:]):
    parse_flags(pkgutil.resolve_name(_CONFIGS[_script.stem]), ["--help"])
