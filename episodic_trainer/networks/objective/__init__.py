"""What training minimises and reports."""
