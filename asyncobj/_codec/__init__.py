"""Objects to segments of bytes and back: a pickle first, then the memory that it refers to."""
