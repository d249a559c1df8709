"""Wide expert parallelism on DeepEP and DeepGEMM."""


def register() -> None:
    pass
