"""One spec for each optimizer and schedule: all that is particular to it."""
