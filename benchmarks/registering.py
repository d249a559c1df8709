"""What registering the plugin takes and imports, in a process that needs nothing from it."""

import argparse
import multiprocessing
import sys
import tempfile
import time
from statistics import median

import vllm_tppad

REPEATS = 9


def register(bytecode: str, write: bool) -> tuple[float, set[str]]:
    """Milliseconds, and the modules that came with it. Their bytecode is looked for in this folder alone."""
    sys.pycache_prefix, sys.dont_write_bytecode = bytecode, not write
    before, started = set(sys.modules), time.perf_counter()
    vllm_tppad.register()
    return 1000 * (time.perf_counter() - started), set(sys.modules) - before


def in_new_process(bytecode: str, write: bool = False) -> tuple[float, set[str]]:
    with multiprocessing.get_context("fork").Pool(1) as fresh:
        return fresh.apply(register, (bytecode, write))


def timing(bytecode: str) -> str:
    times = [in_new_process(bytecode)[0] for _ in range(REPEATS)]
    return f"{median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    import vllm.engine.arg_utils  # noqa: F401  # it is what loads the plugins

    with tempfile.TemporaryDirectory() as bytecode:
        print(f"Compiling from source: {timing(bytecode)}")
        _, imported = in_new_process(bytecode, write=True)
        print(f"With bytecode cached: {timing(bytecode)}")
    of_vllm = sorted(name for name in imported if name.startswith("vllm."))
    print(f"Packages imported: {', '.join(sorted({name.partition('.')[0] for name in imported}))}")
    print(f"Modules of vLLM imported: {', '.join(of_vllm) or 'none'}")


if __name__ == "__main__":
    main()
