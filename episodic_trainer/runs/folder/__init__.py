"""What a run keeps in its folder, and checks against it on resume."""
