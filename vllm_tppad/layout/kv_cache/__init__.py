"""How the caches of ranks with unequal heads share the engine's blocks."""
