"""Which ranks hold what, and how they exchange figures, names and failures."""
