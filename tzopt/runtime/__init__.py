"""From the Plan to one optimizer, and all that it does in a step."""
