"""Making environments, and stepping them in-process, in subprocesses or as a native batch."""
