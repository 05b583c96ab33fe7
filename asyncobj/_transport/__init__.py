"""What carries a call to the other ranks: private links (`host`) or the backend (`group`)."""
