"""The CPU and the GPU: memory, compiling, launching and streams."""
