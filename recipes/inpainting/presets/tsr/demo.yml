# The defaults in config.py are this preset: a few minutes on a CPU, and no download.
