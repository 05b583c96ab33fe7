"""The default transport: the protocols, run over private links between the ranks.

`transport` runs a group's engine. `addresses`, `directory`, `listener` and `connector` make a
socket to a peer, and `link` frames it. `peer` and `transfers` move payloads over it, in pieces that
the `carriers` take: shared files inside a machine, and a private Gloo pair between machines.
"""
