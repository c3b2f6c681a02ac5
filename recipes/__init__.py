"""Training recipes: one loop per file, with its networks and data in a domain folder."""
