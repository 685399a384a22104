"""TF-Agents' TFRecords: reading and writing."""
