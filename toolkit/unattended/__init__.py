"""What lets a run finish with nobody watching: restarts, the watchdog, and undoing bad steps."""
