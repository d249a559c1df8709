"""What the commands do, apart from reading arguments and printing. vLLM is imported only in launchers."""
