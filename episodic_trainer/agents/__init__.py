"""What chooses actions, and the copies of environments that planners search in."""
