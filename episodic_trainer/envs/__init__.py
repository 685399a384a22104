"""Making and copying Gymnasium environments, and small tasks to learn on."""
