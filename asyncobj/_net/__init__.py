"""The private connections of the host transport: finding peers, dialling them, moving frames."""
