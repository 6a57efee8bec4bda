"""A training script for `whyidle demo` to diagnose."""
