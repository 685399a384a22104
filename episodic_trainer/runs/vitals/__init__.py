"""What a run measures of itself as it goes, from which `findings` tell why it does not learn."""
