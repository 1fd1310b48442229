"""The msgpack format, and the sockets and files that carry it."""
