"""Layout arithmetic and the family tables. Nothing here imports vLLM or torch."""
