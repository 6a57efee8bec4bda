"""Judges an environment for `whyidle check`, and says what to type."""
