"""From text to a checked message. Nothing here imports torch."""
