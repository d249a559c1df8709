"""Figures as people read them."""


def size(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
