"""Runs outside the job: starts it, and samples it."""
