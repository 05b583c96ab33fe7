"""The transport over the user's own backend. Each call is a chain of that backend's Work handles.

A backend matches collectives by launch order, so only the calling thread launches one. On Gloo that
is the all-gather of sizes alone. All that follows it is tagged sends and receives, which no launch
of the user's can be confused with, so a library thread posts them and the call never waits. NCCL
has no tags and forbids launching from a second thread, so there the calling thread waits for the
sizes and launches the payload itself.

`chain` is what a collective decides between its steps, `comm` is how those steps are launched,
`messages` and `inbox` have sends and receives, and `transport` puts each on the right thread.
"""
