"""Tests that run on several real processes."""
