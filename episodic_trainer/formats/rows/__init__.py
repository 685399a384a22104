"""What the formats with one row per step share: names for roles, and cutting rows into episodes."""
