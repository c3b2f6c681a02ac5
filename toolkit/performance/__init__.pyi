from .graphs import GraphFailure as GraphFailure
from .kernels import configure_kernels as configure_kernels
from .kernels import fuse_attention as fuse_attention
from .kernels import keep_freed_memory as keep_freed_memory
from .options import MIN_STEPS_TO_COMPILE as MIN_STEPS_TO_COMPILE
from .options import Performance as Performance
