"""What ranks say to each other, and in which order. No torch, thread, socket or clock."""
