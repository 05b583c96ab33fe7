"""The default transport: the protocols, run over private links between the ranks.

`callers` is what the program's threads do for a call, and `transport` runs the engine for the rest.
`connect` makes a socket to a peer, and `link` frames it. Inside a machine `logs` carry each call's
first frame. `peer` joins those, and moves large objects over them by way of `payloads`.
"""
