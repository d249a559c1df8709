"""The part of `plan` that imports vLLM: it builds splits on the dry GPU, in a process of its own."""
