"""CSV, TSV, JSON Lines and Parquet with one row per step."""
