"""The default transport: the protocols, run over private links between the ranks.

`transport` runs a group's engine, and `submissions` holds the calls on their way to it. `connect`
makes a socket to a peer, and `link` frames it. Inside a machine a `log` carries each call's first
frame. `peer` joins those, and moves large objects over them by way of `payloads`.
"""
