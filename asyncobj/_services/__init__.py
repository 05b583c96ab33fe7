"""What is built on calls alone: the collector, `share` and `map`."""
