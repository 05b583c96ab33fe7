"""What ranks say to each other, and when. Nothing here knows torch, threads, sockets or a clock.

Theory of operation
-------------------
Each rank has one `Engine` per process group. Events go in (a request, a frame, a lost peer, the
time) and effects come out (frames to send, requests that have finished). The host transport runs
it on real sockets, and the tests run the same code on a simulated network.

Every collective begins with the same exchange of sizes, up a tree and down again. Because that
round does not depend on the operation, ranks that made different calls still meet, and all reach
the same decision on a mismatch or failure. Small objects travel with the sizes. Large ones
follow as payloads, and only to the ranks that need them.

Sends and receives take no part in that round. They go from one rank's outbox to another's mailbox.

The words used here are in the glossary of docs/architecture.md.
"""
