"""Runs the rules, ranks their findings and builds the report."""
