"""Find out why your GPU is idle while you train."""
