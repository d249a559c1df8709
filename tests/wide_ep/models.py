"""The checkpoints of these tests, and a plain MoE to compare with."""

import functools

import torch
from torch.nn import functional

from tests import sizes as full_size
from tests.checkpoints import quantized, tiny
from tests.checkpoints.files import derive, read
from tests.wide_ep.stand_ins import FP8, from_fp8, to_fp8

HIDDEN, WIDTH, BLOCK = 2048, 128, "model.layers.0.mlp"
R1_ROUTING = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
R1 = full_size.R1 | R1_ROUTING | {"max_position_embeddings": 4096}


def r1_config(**changes):
    return full_size.saved(R1 | changes)


@functools.cache
def narrow_r1(experts=256):
    """One layer in block FP8, with the narrowest experts that the kernels take; with 256, R1's routing."""
    sizes = {
        "hidden_size": HIDDEN,
        "moe_intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
    }
    folder = quantized(tiny("deepseek_v3", **sizes, n_routed_experts=2, n_group=1), "fp8_block")
    config, tensors = read(folder)
    config |= R1_ROUTING if experts == 256 else {"n_routed_experts": experts}
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    pool = random(2 * HIDDEN * WIDTH).to(FP8)  # each matrix is another window on it
    matrices = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    for expert in range(experts):
        for index, (name, (rows, columns)) in enumerate(matrices.items()):
            key = f"{BLOCK}.experts.{expert}.{name}.weight"
            tensors[key] = pool[3 * expert + index :][: rows * columns].view(rows, columns)
            tensors[f"{key}_scale_inv"] = (0.3 * random(rows // 128, columns // 128)).exp() / columns**0.5
    # One input column for each expert, so that no rounding can change a token's choice.
    tensors[f"{BLOCK}.gate.weight"] = torch.eye(experts, HIDDEN)
    tensors[f"{BLOCK}.gate.e_score_correction_bias"] = 1e-4 * random(experts)
    return derive(folder, "experts", config, tensors)


def tokens(counts, favouring=()):
    """Inputs for ranks with these numbers of tokens. Every token chooses the favoured experts."""
    x = torch.randn(sum(counts), HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    x[:, list(favouring)] = 8
    return [part.numpy() for part in x.split(counts)]


def plain_moe(folder, inputs):
    """DeepSeek-V3's MoE block on all the tokens, in one process, and how many tokens chose each expert."""
    config, tensors = read(folder)
    x = torch.cat([torch.from_numpy(part) for part in inputs])

    def mlp(name, x, rounded):
        def linear(projection, x):
            key = f"{BLOCK}.{name}.{projection}_proj.weight"
            return (rounded(x) @ from_fp8(tensors[key], tensors[f"{key}_scale_inv"]).T).bfloat16().float()

        return linear("down", functional.silu(linear("gate", x)) * linear("up", x))

    scores = (x @ tensors[f"{BLOCK}.gate.weight"].T).sigmoid()
    groups = (scores + tensors[f"{BLOCK}.gate.e_score_correction_bias"]).unflatten(1, (config["n_group"], -1))
    ranking = groups.topk(2).values.sum(-1).argsort(descending=True).argsort()
    allowed = groups.where(ranking[..., None] < config["topk_group"], -torch.inf)
    chosen = allowed.flatten(1).topk(config["num_experts_per_tok"]).indices
    weights = config["routed_scaling_factor"] * functional.normalize(scores.gather(1, chosen), p=1)

    output = mlp("shared_experts", x, lambda x: x)
    for expert in chosen.unique().tolist():
        token, choice = torch.where(chosen == expert)
        routed = mlp(f"experts.{expert}", x[token], lambda x: from_fp8(*to_fp8(x)))
        output[token] += weights[token, choice, None] * routed
    return output, chosen.flatten().bincount(minlength=config["n_routed_experts"]).tolist()


def worst_error(ranks, expected):
    """The largest relative error of any token's output."""
    output = torch.cat([torch.from_numpy(rank["output"]) for rank in ranks])
    return float(((output - expected).norm(dim=1) / expected.norm(dim=1)).max())
