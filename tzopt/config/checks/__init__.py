"""Checks that relate one setting to another. A single value's limits are in the schema."""
