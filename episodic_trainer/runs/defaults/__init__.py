"""Default configs, worked out from a survey of the data."""
