"""Keys, values and rows as bytes."""
