"""Takes large `bytes` out of a finished pickle, so that each can arrive straight in its own object.

Pickle has no hook for `bytes` short of a Python call for every object. But it hands a large one to
its file's `write` as it is, right after a chunk that ends with the opcode and the length. Those two
are swapped here for a call of `load.blob`.
"""

import pickle

MIN_BYTES = 2**16  # Pickle writes anything shorter into a frame.
# In a shorter pickle, the copies that this saves cost less than it does.
_WORTHWHILE = 513 * 1024

_CALL = pickle.GLOBAL + b"asyncobj._codec.load\nblob\n" + pickle.BININT


def extract(chunks: list[bytes]) -> list[bytes]:
    """Rewrite `chunks` in place, and return the objects that they no longer hold."""
    blobs: list[bytes] = []
    if sum(map(len, chunks)) <= _WORTHWHILE:
        return blobs
    for at, chunk in enumerate(chunks):
        # A long chunk of pickle's own making is a frame, whatever the chunk before it ends with.
        if at and MIN_BYTES <= len(chunk) < 2**32 and not chunk.startswith(pickle.FRAME):
            header = pickle.BINBYTES + len(chunk).to_bytes(4, "little")
            if chunks[at - 1].endswith(header):
                chunks[at - 1] = chunks[at - 1].removesuffix(header)
                number = len(blobs).to_bytes(4, "little")
                chunks[at] = _CALL + number + pickle.TUPLE1 + pickle.REDUCE
                blobs.append(chunk)
    return blobs
