"""Builds batches before they are asked for, and finds out whether that changes anything."""
