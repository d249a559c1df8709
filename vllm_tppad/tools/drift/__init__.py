"""Find what has changed in another vLLM that the plugin depends on. That vLLM is read, and never run."""
