# Generated phantoms and a small network, for a first look on a CPU. These are the defaults.
