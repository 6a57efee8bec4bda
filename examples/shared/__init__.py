"""What the five trainers share."""
