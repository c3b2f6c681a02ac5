"""Annotated videos and plain photos, as clips and as training samples."""
