"""Compare the ways to run a model on some GPUs. Only `building/` imports vLLM."""
