"""Keeps trials from the user's files and services."""
