"""Chooses trials, keeps them away from the user's files, and judges what they show."""
