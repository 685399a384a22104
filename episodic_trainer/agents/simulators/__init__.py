"""What planners imagine the future with: copies of the environment, or a learned model."""
