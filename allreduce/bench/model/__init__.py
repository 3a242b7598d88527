"""`allreduce bench --model`: how quickly a model reads and writes tokens."""
