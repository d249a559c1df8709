"""Compare with one rank where FP8 rounds: in a KV cache, an indexer or a layer's activations.

A difference of 1e-7 in a sum now and then rounds a key the other way, and the next layers magnify that.
So each rank measures a sublayer's input against one rank's, and then goes on with one rank's.
No error is lost that way: each sublayer's output is measured at the next, and the last in the scores.
"""

import functools
import itertools
import math
import pkgutil
import tempfile
from pathlib import Path

import torch

from tests.checkpoints import files
from vllm_tppad.nogpu import engine

V4_EXPERTS = "deepseek_v4.nvidia.model:DeepseekV4MoE.forward"
V32 = ("deepseek_v32.attention:DeepseekV32Attention.forward",)
SUBLAYERS = {
    "deepseek_v32": V32,
    "glm_moe_dsa": V32,
    "deepseek_v4": ("deepseek_v4.attention:DeepseekV4Attention.forward", V4_EXPERTS),
    "deepseek_v41": (
        "deepseek_v41.attention:DeepseekV4Attention.forward",
        "deepseek_v41.attention:DeepseekV4Attention.forward_kv",
        "deepseek_v41.nvidia.dspark:DSparkDeepseekV4Model.precompute_and_store_context_kv",
        V4_EXPERTS,
    ),
}


class Lockstep:
    """Runs one rank, with the plugin off."""

    def __init__(self, launcher, model, **options):
        self.run = functools.partial(engine.run, launcher, model, **options)
        self.sublayers = SUBLAYERS[files.read(model)[0]["model_type"]]
        self.folder = Path(files.new_folder("lockstep"))
        record = functools.partial(intercept, self.sublayers, self.folder, torch.save)
        self.whole = self.run(1, env={"VLLM_TPPAD": "0"}, prepare=record)

    def difference(self, tp, prepare=lambda: None, **options):
        """The largest, in a log-probability or in an input relative to its largest value."""
        with tempfile.NamedTemporaryFile("r") as log:
            visit = functools.partial(measure_and_replace, log.name)
            follow = functools.partial(intercept, self.sublayers, self.folder, visit)
            split = self.run(tp, prepare=lambda: (prepare(), follow()), **options)
            errors = [float(line) for line in log]
        assert len(errors) == tp * len(list(self.folder.iterdir())) > 0
        return max(engine.difference(self.whole, split), *errors)


def intercept(sublayers, folder, visit):
    """Call `visit(tensor, file)` on the hidden states that enter these methods, with a file for each call."""
    calls = itertools.count()

    def visiting(method):
        @functools.wraps(method)
        def call(*args, **kwargs):
            for value in (*args, *kwargs.values()):
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    visit(value, folder / str(next(calls)))
            return method(*args, **kwargs)

        return call

    for sublayer in sublayers:
        path, _, name = sublayer.rpartition(".")
        owner = pkgutil.resolve_name(f"vllm.models.{path}")
        setattr(owner, name, visiting(getattr(owner, name)))


def measure_and_replace(log, tensor, file):
    expected = torch.load(file)
    error = ((tensor - expected).abs().max() / expected.abs().max()).nan_to_num(math.inf, math.inf)
    with open(log, "a") as lines:
        print(float(error), file=lines)
    tensor.copy_(expected)
