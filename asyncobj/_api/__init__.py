"""What users call: the six functions, `Channel` and the tensor collectives, with their checks."""
