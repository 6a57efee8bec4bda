"""Plain data, and saving and loading it."""
