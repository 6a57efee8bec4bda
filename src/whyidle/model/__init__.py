"""Plain data, and saving and loading it."""

VERSION = "0.1.0"
