"""What tools/gpu-check runs. Only the modules of `with_torch` need more than Python's standard library."""
