"""Compare the ways to run a model on some GPUs. Only `measure.py` imports vLLM."""
