"""How two ranks find each other and get a socket."""
