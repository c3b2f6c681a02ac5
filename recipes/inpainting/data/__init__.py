"""Photos and masks: reading them, making training samples, and writing results."""
