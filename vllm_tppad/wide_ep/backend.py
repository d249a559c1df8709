"""Choose the all-to-all backend from `VLLM_ALL2ALL_BACKEND`, and check the finished configuration."""

import os
from collections.abc import Callable
from typing import Any, get_args

from vllm import envs
from vllm.logger import init_logger

from vllm_tppad.corrections import note
from vllm_tppad.errors import Refused
from vllm_tppad.patches.seams import Seams
from vllm_tppad.wide_ep import kernels, limits, spares
from vllm_tppad.wide_ep.ranks import ep_size, needs_equal_counts

VARIABLE = "VLLM_ALL2ALL_BACKEND"

logger = init_logger("vllm.tppad")
seams = Seams()


def declare_variable() -> None:
    """Stop vLLM from reporting the variable as unknown."""
    envs.environment_variables.setdefault(VARIABLE, lambda: os.environ.get(VARIABLE))


def requested() -> str | None:
    """The backend that the variable names. Quotes survive in an env file, so they are dropped here."""
    from vllm.config.parallel import All2AllBackend

    typed = os.environ.get(VARIABLE, "")
    name = typed.strip().strip("'\"").lower().replace("-", "_")
    choices = sorted(set(get_args(All2AllBackend)) - {"passthrough"})  # as on vLLM's command line
    if name and name not in choices:
        raise Refused(f"{VARIABLE}={typed!r} is not an all-to-all backend. Choose from {', '.join(choices)}.")
    return None if name in ("", "auto") else name


def why_unused(args: Any) -> str | None:
    """Why these `EngineArgs` leave the variable without effect, if they do."""
    if args.all2all_backend != "auto":
        return f"--all2all-backend {args.all2all_backend} takes precedence"
    if not args.enable_expert_parallel:
        return "it needs --enable-expert-parallel"
    if max(args.data_parallel_size, envs.VLLM_DP_SIZE, args.prefill_context_parallel_size) == 1:
        return "it needs --data-parallel-size above 1"
    return None


@seams.wrap("vllm.engine.arg_utils:EngineArgs.create_engine_config")
def create_engine_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    """The choice goes into the configuration, which every engine and worker is sent."""
    typed = os.environ.get(VARIABLE, "").strip()
    if reason := why_unused(self):  # so not even a wrong value matters
        if typed not in ("", "auto", self.all2all_backend):
            logger.warning("%s=%s has no effect: %s.", VARIABLE, typed, reason)
    elif name := requested():
        note(f"Using --all2all-backend {name}, from {VARIABLE}.")
        self.all2all_backend = name
    config = original(self, *args, **kwargs)

    # Workers install these on import and only log a seam that has moved, so insist on them here.
    parallel = config.parallel_config
    if config.model_config.get_num_experts() % ep_size(parallel):
        (spares if needs_equal_counts(parallel) else kernels).seams.install()
        if config.model_config.hf_text_config.model_type == "gpt_oss":
            note("Each rank loads its own experts of gpt-oss, although the ranks do not divide them.")
    if limits.apply_to(parallel):
        limits.check_config(config)
        limits.seams.install()
    return config
