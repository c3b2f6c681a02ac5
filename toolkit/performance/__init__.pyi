from .fallbacks import Fallbacks as Fallbacks
from .kernels import configure_kernels as configure_kernels
from .kernels import fuse_attention as fuse_attention
from .options import MIN_STEPS_TO_COMPILE as MIN_STEPS_TO_COMPILE
from .options import Performance as Performance
