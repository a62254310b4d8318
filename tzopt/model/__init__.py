"""What a model is made of: modules under any wrapper, hooks, tensors and parameter groups."""
