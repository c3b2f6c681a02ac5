# The defaults: a few minutes on a CPU, from the built-in photos, with no download.
