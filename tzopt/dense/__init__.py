"""The optimizers of dense parameters: instances, their precision, kernels and state."""
