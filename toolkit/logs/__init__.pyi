from .comparing import compare_runs as compare_runs
from .listing import describe_runs as describe_runs
