"""The library's threads and its process-wide state. Nothing here knows what a collective is."""
