"""Making Gymnasium environments, reading their spaces, and small tasks to learn on."""
