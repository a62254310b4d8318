"""For a trainer that wires its own optimizers: classes, their arguments, and schedulers."""
