"""What runs a model and its objective on a framework."""
