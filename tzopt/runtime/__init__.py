"""The working parts of the optimizer, and the stages of its step."""
