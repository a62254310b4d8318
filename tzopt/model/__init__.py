"""What a model holds: its modules under any wrapper, and tensors that are split over ranks."""
