"""What ranks say to each other, and when. Nothing here knows torch, threads, sockets or a clock.

A rank's state for one process group has two parts.

- `shared` holds facts that are only ever added, and any thread may add them: a call has its number
  (`tickets`), a frame of sizes has come (`table`), a message has gone to a receive (`matching`).
- The `engine` does all that follows from those facts: payloads, deadlines, losses and forgetting.
  One thread owns it. Events go in and effects come out, so the host transport runs it on real
  sockets, and the tests run the same code on a simulated network.

Every collective begins with the same phase, in which each rank gives the others its sizes. Because
that does not depend on the operation, ranks that made different calls still meet, and all reach the
same verdict on a mismatch or a failure. Small objects travel with the sizes. Large ones follow as
payloads, and only to the ranks that need them.

Sends and receives take no part in that phase. They go from one rank's outbox to another's mailbox.

The words used here are in the glossary of docs/architecture.md.
"""
