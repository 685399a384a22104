"""What every other layer shares: pytrees, signatures, episodes, batches and saved state."""
