"""Objects to segments of bytes and back.

Segment 0 is a pickle. The memory of tensors and arrays follows out of band, one segment each, in
the order in which the pickle asks for it. Tiny ones cost less inside the pickle. Small accelerator
tensors share the last two segments, which are a table of their sizes and then their bytes.
"""
