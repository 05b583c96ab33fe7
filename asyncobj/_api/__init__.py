"""What users call. Checks arguments and holds no protocol logic."""
