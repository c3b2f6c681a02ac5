from .listing import describe_runs as describe_runs
