"""Tests that run in the test process alone."""
