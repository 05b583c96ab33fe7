"""How a large object crosses to a peer: by a shared file, by Gloo or by the link."""
