"""CPU ranks: the real engine, a process a rank over gloo, with torch in place of compiled kernels."""
