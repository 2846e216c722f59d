"""Plain data that imports no torch."""
