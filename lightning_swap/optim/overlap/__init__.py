"""Running the update during the next forward pass."""
