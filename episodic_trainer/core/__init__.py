"""What every other layer shares: pytrees, signatures, episodes, batches, hooks and protocols."""
