"""One call from its start to its result, and the future that reads it."""
