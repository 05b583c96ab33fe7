"""What ranks say to each other, and when. Nothing here knows torch, threads, sockets or a clock.

Theory of operation
-------------------
Each rank has one `Engine` per process group. Events go in (a request, a frame, a lost peer, the
time) and effects come out (frames to send, requests that have finished). The host transport runs
it on real sockets, and the tests run the same code on a simulated network.

Every collective begins with the same exchange of sizes, up a tree and down again. Because that
round does not depend on the operation, ranks that made different calls still meet, and all reach
the same verdict on a mismatch or a failure. Small objects ride along with the sizes. Large ones
follow as payloads, and only to the ranks that need them.

Sends and receives take no part in that round. They go from one rank's outbox to another's mailbox.

Glossary
--------
request     One call on one rank. It never changes once made.
channel     An order of calls that is independent of all others. On the wire it is a number.
turn        A collective's sequence number within its channel. Ranks pair calls by it.
signature   A hash of all that the ranks of a collective must agree on.
forfeit     The turn of a rank that could not make its call. It agrees with every signature.
part        What one rank tells another in the exchange of sizes: an object, an offer or a failure.
inline      Said of an object that is small enough to travel inside a frame.
payload     An encoded object that is too large for that. An offer announces it.
eager       Said of a message that is sent without waiting for a receive.
rendezvous  The other way: the message is offered, and moves once the receiver accepts it.
credit      The bytes that a sender may still send eagerly to one peer.
deal        The handing out of a shared sequence's indices. The coordinator is the rank that counts.
frame       The unit that travels on a link.
link        The connection between two ranks of one group. It keeps frames in order.
join        The group's hidden first collective, in which ranks learn where all the others are.
layout      Which ranks share a machine.
gateway     The rank that takes a payload into its machine and passes it on to the others there.
lost        Said of a rank from which nothing more can come: it died, left or cannot be reached.
doomed      Said of a collective that cannot finish without a lost rank.
"""
