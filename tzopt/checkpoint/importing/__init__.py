"""Making a snapshot from the state of an optimizer that is not ours."""
