"""How a call in a launcher's process tells its caller how far it has come."""

from multiprocessing.connection import Connection

STEP = "step"  # in the place of a traceback: the value is news of progress, and the result is still to come

caller: Connection | None = None


def report(step: str) -> None:
    if caller:
        caller.send((step, STEP))
