"""What the GPU kernels cost, read from their machine code. Needs compilers, but no GPU."""
