"""Compares two versions of a job: saved runs, or live jobs that take turns."""
