"""From sections to the Recipe, with inheritance done, and the checks on it."""
