"""Which parameter gets what, and why. Nothing here imports torch."""
