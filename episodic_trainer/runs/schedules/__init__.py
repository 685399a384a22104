"""Arguments that change as a run goes on: by a schedule, or by the stages of a curriculum."""
