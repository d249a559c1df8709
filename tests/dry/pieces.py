"""Load a small checkpoint under CUDA's choices, and compute each layer from what a rank then holds.

Nothing here reads a span: the ranks' outputs add up to the whole's only if the right pieces met.
"""

import torch
from torch.nn import functional

from tests.checkpoints import files

TOKENS = 5


def loaded(folder, tp, rank, options, visit):
    """`visit(module)` for each module of the rank's model and draft, by name, where it gives something."""
    from vllm_tppad.nogpu.dry.build import configure
    from vllm_tppad.nogpu.dry.worker import built

    with built(configure(folder, tp, **options), rank, device="cpu") as worker:
        models = {"target": worker.get_model(), "draft": worker.get_draft_model()}
        models = {role: model for role, model in models.items() if model is not None}
        for model in models.values():
            model.load_weights(files.read(folder)[1].items())
        modules = (pair for role, model in models.items() for pair in model.named_modules(prefix=role))
        with torch.no_grad():
            return {name: value.numpy() for name, module in modules if (value := visit(module)) is not None}


def on_every_rank(dry, folder, tp, visit, env=None, **options):
    return list(dry.map(lambda rank: loaded(folder, tp, rank, options, visit), range(tp), 2, env))


def inputs(width, seed=0):
    return torch.randn(TOKENS, width, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def is_plain(weight):
    return weight is not None and weight.dtype in (torch.float32, torch.bfloat16)


def weight(layer):
    from vllm_tppad.nogpu.cpu.quant import linear_weight

    plain = is_plain(getattr(layer, "weight", None))
    return layer.weight.float().flatten(1) if plain else linear_weight(layer)


def project(layer, x=None):
    matrix = weight(layer)
    return (inputs(matrix.size(1)) if x is None else x) @ matrix.T


def mlp(gate_up, down):
    gate, up = (inputs(down.size(0)) @ gate_up.T).chunk(2, -1)
    return (functional.silu(gate) * up) @ down.T


def experts(layer):
    from vllm_tppad.nogpu.cpu.quant import expert_weights

    plain = is_plain(getattr(layer, "w2_weight", None))
    gate_up, down = (layer.w13_weight.float(), layer.w2_weight.float()) if plain else expert_weights(layer)
    local = layer._expert_map.tolist() if layer.use_ep else range(layer.global_num_experts)
    return sum((1 + expert) * mlp(gate_up[i], down[i]) for expert, i in enumerate(local) if i >= 0)


def grouped_attention(layer):
    """DeepSeek-V4: one shared KV head, sinks, and an output projection for each group of heads."""
    queries, kv = project(layer.wq_b).view(TOKENS, layer.n_local_heads, -1), inputs(layer.head_dim, 1)
    sinks = layer.attn_sink[: layer.n_local_heads].expand(TOKENS, -1)[..., None]
    heads = torch.cat([queries @ kv.T * layer.scale, sinks], -1).softmax(-1)[..., :-1] @ kv
    wo_a = weight(layer.wo_a).view(layer.n_local_groups, layer.o_lora_rank, -1)
    groups = torch.einsum("tgi,goi->tgo", heads.reshape(TOKENS, layer.n_local_groups, -1), wo_a)
    return project(layer.wo_b, groups.flatten(1))


def latent_attention(layer):
    heads = layer.o_proj.input_size_per_partition // layer.v_head_dim
    queries = project(getattr(layer, "q_b_proj", None) or layer.q_proj).view(TOKENS, heads, -1)
    keys, values = (
        project(layer.kv_b_proj).view(TOKENS, heads, -1).split([layer.qk_nope_head_dim, layer.v_head_dim], -1)
    )
    keys = torch.cat([keys, inputs(queries.size(-1) - keys.size(-1))[:, None].expand(-1, heads, -1)], -1)
    output = functional.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (queries, keys, values)))
    output = output.transpose(0, 1).flatten(1)
    if gate := getattr(layer, "fused_qkv_a_g_proj", None) or getattr(layer, "g_proj", None):
        output = output * project(gate)[:, -output.size(1) :].sigmoid()
    return project(layer.o_proj, output)


def delta_attention(layer):
    """Not Kimi's recurrence, but a function in which each of a head's tensors meets the others."""
    stacked = layer.in_proj_qkvgfab
    q, k, v, gate, low_rank, beta, *_ = project(stacked).split(stacked.output_partition_sizes, -1)
    q, k, v = (x * w for x, w in zip((q, k, v), weight(layer.conv1d).sum(-1).chunk(3), strict=True))
    decay = (project(layer.f_b_proj, low_rank) + layer.dt_bias).sigmoid()
    per_head = (beta + layer.A_log).sigmoid().repeat_interleave(layer.head_dim, -1)
    return project(layer.o_proj, v * (q * k).sigmoid() * gate.sigmoid() * decay * per_head)


def delta_net(layer):
    """Likewise for Qwen3.5, whose small projection CUDA keeps whole on every rank under AWQ."""
    *_, v, z = project(layer.in_proj_qkvz).split(layer.in_proj_qkvz.output_partition_sizes, -1)
    b, a = layer.split_ba(project(layer.in_proj_ba))
    per_head = (b.sigmoid() * (a + layer.dt_bias + layer.A_log).sigmoid()).repeat_interleave(
        layer.head_v_dim, -1
    )
    return project(layer.out_proj, v * z.sigmoid() * per_head)


def output(module):
    """This rank's term of a layer's output."""
    if hasattr(module, "gate_up_proj"):
        return mlp(weight(module.gate_up_proj), weight(module.down_proj))
    if hasattr(module, "expert_map_manager") and hasattr(module, "_load_w2"):
        return experts(module)
    functions = {"wo_a": grouped_attention, "in_proj_qkvgfab": delta_attention, "in_proj_ba": delta_net}
    if hasattr(module, "kv_b_proj") and hasattr(module, "o_proj"):
        return latent_attention(module)
    return next((function(module) for name, function in functions.items() if hasattr(module, name)), None)
