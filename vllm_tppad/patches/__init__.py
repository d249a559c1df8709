"""Wrappers around vLLM's functions, by the phase of a start. `plugin/features.py` lists them all."""
