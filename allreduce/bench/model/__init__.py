"""The benchmark of how quickly a language model reads and writes tokens."""
