"""The epoch loop with its checkpoints and metrics, and runs built from gin configs."""
