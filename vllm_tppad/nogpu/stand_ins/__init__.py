"""Torch in place of compiled code, where CPU ranks and the simulated GPU need the same."""
