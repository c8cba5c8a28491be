"""Reading a file's header to find its size and the decoder that should get it."""
