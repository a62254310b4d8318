"""What `step()` does: the runner, and one file for each stage."""
