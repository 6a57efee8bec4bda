"""`run --auto`: tunes the user's real run while it trains."""
