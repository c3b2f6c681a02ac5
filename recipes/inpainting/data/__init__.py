"""Photos and masks: reading them, and making training samples."""
