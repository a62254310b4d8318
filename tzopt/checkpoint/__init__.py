"""The saved form of an optimizer, restoring it, and the folder on disk."""
