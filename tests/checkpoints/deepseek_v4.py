"""DeepSeek-V4 and V4.1 under the names that vLLM's loaders read: FP8 linears, FP4 experts, drafts included.

With `quantization_config=None` they are in bfloat16.
`compress_ratios` has an entry for each layer, and then for each layer of the draft.
"""

# ruff: noqa: C408

from types import SimpleNamespace

import torch

from tests.checkpoints.files import write
from tests.checkpoints.formats import pack, round_matrix
from tests.checkpoints.tensors import linear, random_tensor, seeded, under

BASE = dict(
    architectures=["DeepseekV4ForCausalLM"],
    model_type="deepseek_v4",
    dtype="bfloat16",
    vocab_size=443,
    hidden_size=256,
    num_hidden_layers=4,
    max_position_embeddings=512,
    bos_token_id=0,
    eos_token_id=1,
    tie_word_embeddings=False,
    rms_norm_eps=1e-6,
    num_attention_heads=16,
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=128,
    o_groups=8,
    o_lora_rank=256,
    sliding_window=128,
    rope_theta=10000,
    compress_rope_theta=160000,
    rope_scaling=dict(
        rope_type="yarn", factor=4, beta_fast=32, beta_slow=1, original_max_position_embeddings=128
    ),
    index_n_heads=32,
    index_head_dim=128,
    index_topk=512,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    hidden_act="silu",
    swiglu_limit=10.0,
    moe_intermediate_size=512,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    scoring_func="sqrtsoftplus",
    topk_method="noaux_tc",
)
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", scale_fmt="ue8m0")
FAMILIES = {
    "deepseek_v4": dict(
        BASE,
        compress_ratios=[0, 4, 128, 4, 0],
        num_hash_layers=1,
        expert_dtype="fp4",
        num_nextn_predict_layers=1,
        quantization_config=dict(FP8, weight_block_size=[128, 128]),
    ),
    "deepseek_v41": dict(
        BASE,
        architectures=["DeepseekV41ForCausalLM"],
        model_type="deepseek_v41",
        num_hidden_layers=6,
        compress_ratios=[0, 2, 2, 1, 1, 1, 0, 0],
        kv_source_layer_ids=[1, 3],
        index_source_layer_ids=[1, 3, 5],
        candidate_source_layer_id=3,
        candidate_topk_blocks=2048,
        candidate_block_size=8,
        engram_layer_ids=[1],
        engram_num_embeddings=[2946],  # the sum of the first 24 primes from 64
        engram_max_ngram_size=4,
        engram_vocab_size=64,
        engram_n_heads=8,
        engram_head_dim=64,
        engram_pad_token_id=2,
        engram_compressed_vocab_size=443,
        num_nextn_predict_layers=2,
        dspark_block_size=5,
        dspark_noise_token_id=440,
        dspark_target_layer_ids=[4, 5],
        dspark_markov_rank=64,
        dspark_n_routed_experts=4,
        dspark_num_experts_per_tok=2,
        image_token_id=441,
        vision_config=dict(
            num_hidden_layers=2,
            hidden_size=512,
            num_attention_heads=8,
            intermediate_size=704,
            patch_size=14,
            downsample_ratio=3,
        ),
        quantization_config=dict(FP8, weight_block_size=[32, 32], expert_dtype="fp4"),
    ),
}
OUTSIDE_TEXT_CONFIG = (
    "architectures",
    "model_type",
    "dtype",
    "image_token_id",
    "vision_config",
    "quantization_config",
)
FLOAT32 = ("hc_", "attn_sink", ".ape", "gate.bias")


class Quantized(tuple):
    """The shape of a matrix that is stored with scales."""


def save(folder, settings):
    c = SimpleNamespace(**settings)
    v41 = c.model_type == "deepseek_v41"
    shapes = {"embed.weight": (c.vocab_size, c.hidden_size), "head.weight": (c.vocab_size, c.hidden_size)}
    shapes["norm.weight"] = (c.hidden_size,)
    for index in range(c.num_hidden_layers):
        layer = block(c, c.n_routed_experts) | (v41_extras if v41 else v4_extras)(c, index)
        shapes |= under(f"layers.{index}", layer)
    shapes |= dspark(c) | tower(c) if v41 else mixer(c, "head", c.hc_mult, 1) | mtp(c)
    tensors = {}
    for name, shape in shapes.items():
        if shape is not None:
            tensors |= stored(c, name, shape)
    if v41:
        outside = {key: settings.pop(key) for key in OUTSIDE_TEXT_CONFIG}
        save_tokenizer(folder, c.vocab_size)
        settings = outside | {"text_config": settings | {"model_type": "deepseek_v41_text"}}
    write(folder, settings, tensors)


def save_tokenizer(folder, size):
    """Engram hashes what each token spells."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(token): token for token in range(size)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def stored(c, name, shape):
    weight = random_tensor(name, shape)
    if name.endswith("tid2eid"):
        return {name: random_tensor(name, (shape[0], c.n_routed_experts)).topk(shape[1]).indices}
    if not isinstance(shape, Quantized):
        return {name: weight if any(part in name for part in FLOAT32) else weight.bfloat16()}
    if not c.quantization_config and not name.endswith("engram.embed"):
        return {f"{name}.weight": weight.bfloat16()}
    if ".experts." in name:
        rounded = round_matrix(weight, "mxfp4", (1, 32), seeded(name))
        values = pack(rounded.values, dtype=torch.uint8).view(torch.int8)
    else:
        block = (1, 32) if name.endswith("engram.embed") else c.quantization_config["weight_block_size"]
        rounded = round_matrix(weight, "mxfp8", block, seeded(name))
        values = rounded.values
    return {f"{name}.weight": values, f"{name}.scale": rounded.scales.view(torch.float8_e8m0fnu)}


def mixer(c, name, rows, scales):
    return {
        f"hc_{name}_fn": (rows, c.hc_mult * c.hidden_size),
        f"hc_{name}_base": (rows,),
        f"hc_{name}_scale": (scales,),
    }


def block(c, experts):
    hidden, heads = c.hidden_size, c.num_attention_heads * c.head_dim
    shapes = {
        "attn_norm.weight": (hidden,),
        "attn.attn_sink": (c.num_attention_heads,),
        "attn.wq_a": Quantized((c.q_lora_rank, hidden)),
        "attn.q_norm.weight": (c.q_lora_rank,),
        "attn.wq_b": Quantized((heads, c.q_lora_rank)),
        "attn.wkv": Quantized((c.head_dim, hidden)),
        "attn.kv_norm.weight": (c.head_dim,),
        "attn.wo_a": Quantized((c.o_groups * c.o_lora_rank, heads // c.o_groups)),
        "attn.wo_b": Quantized((hidden, c.o_groups * c.o_lora_rank)),
        "ffn_norm.weight": (hidden,),
        "ffn.gate.weight": (experts, hidden),
        "ffn.gate.bias": (experts,),
        "ffn.gate.bias_vl": (experts,) if hasattr(c, "vision_config") else None,
    }
    widths = {f"experts.{expert}": c.moe_intermediate_size for expert in range(experts)}
    for name, width in (widths | {"shared_experts": c.n_shared_experts * c.moe_intermediate_size}).items():
        up, down = Quantized((width, hidden)), Quantized((hidden, width))
        shapes |= under(f"ffn.{name}", {"w1": up, "w2": down, "w3": up})
    rows = (2 + c.hc_mult) * c.hc_mult
    return shapes | mixer(c, "attn", rows, 3) | mixer(c, "ffn", rows, 3)


def indexer(c):
    return {
        "attn.indexer.wq_b": Quantized((c.index_n_heads * c.index_head_dim, c.q_lora_rank)),
        "attn.indexer.weights_proj.weight": (c.index_n_heads, c.hidden_size),
    }


def v4_extras(c, index):
    ratio, shapes = c.compress_ratios[index], {}

    def compressor(size):
        width = 2 * size if ratio == 4 else size
        matrix = (width, c.hidden_size)
        return {"ape": (ratio, width), "wkv.weight": matrix, "wgate.weight": matrix, "norm.weight": (size,)}

    if ratio:
        shapes |= under("attn.compressor", compressor(c.head_dim))
    if ratio == 4:
        shapes |= indexer(c) | under("attn.indexer.compressor", compressor(c.index_head_dim))
    if index < c.num_hash_layers:
        shapes |= {"ffn.gate.bias": None, "ffn.gate.tid2eid": (c.vocab_size, c.num_experts_per_tok)}
    return shapes


def mtp(c):
    square, norm = Quantized((c.hidden_size, c.hidden_size)), (c.hidden_size,)
    layer = block(c, c.n_routed_experts) | mixer(c, "head", c.hc_mult, 1)
    layer |= {
        "e_proj": square,
        "h_proj": square,
        "enorm.weight": norm,
        "hnorm.weight": norm,
        "norm.weight": norm,
    }
    return {
        f"mtp.{index}.{name}": shape
        for index in range(c.num_nextn_predict_layers)
        for name, shape in layer.items()
    }


def v41_extras(c, index):
    shapes = indexer(c) if index in c.index_source_layer_ids else {}
    if index in c.kv_source_layer_ids:
        shapes |= {
            "attn.compressor.wkv.weight": (c.head_dim, c.hidden_size),
            "attn.compressor.wgate.weight": (c.head_dim, c.hidden_size)
            if c.compress_ratios[index] > 1
            else None,
            "attn.compressor.norm.weight": (c.head_dim,),
            "attn.indexer.wk.weight": (c.index_head_dim, c.head_dim),
            "attn.indexer.k_norm.weight": (c.index_head_dim,),
        }
    if index in c.engram_layer_ids:
        rows = c.engram_num_embeddings[c.engram_layer_ids.index(index)]
        columns = (c.engram_max_ngram_size - 1) * c.engram_n_heads * c.engram_head_dim
        shapes |= {
            "engram.embed": Quantized((rows, c.engram_head_dim)),
            "engram.wkv": Quantized(((c.hc_mult + 1) * c.hidden_size, columns)),
            "engram.q_weight": (c.hc_mult, c.hidden_size),
            "engram.k_weight": (c.hc_mult, c.hidden_size),
        }
    return shapes


def dspark(c):
    last = f"mtp.{c.num_nextn_predict_layers - 1}"
    shapes = {
        "mtp.0.main_proj": Quantized((c.hidden_size, len(c.dspark_target_layer_ids) * c.hidden_size)),
        "mtp.0.main_norm.weight": (c.hidden_size,),
        f"{last}.norm.weight": (c.hidden_size,),
        f"{last}.markov_head.embed.weight": (c.vocab_size, c.dspark_markov_rank),
        f"{last}.markov_head.head.weight": (c.vocab_size, c.dspark_markov_rank),
        f"{last}.confidence_head.proj.weight": (1, c.hidden_size + c.dspark_markov_rank),
    }
    for index in range(c.num_nextn_predict_layers):
        shapes |= under(f"mtp.{index}", block(c, c.dspark_n_routed_experts))
    return shapes


def tower(c):
    v = SimpleNamespace(**c.vision_config)
    width = v.hidden_size
    shapes = {f"image_{mark}": (c.hidden_size,) for mark in ("start", "end", "newline")}
    shapes |= linear("vision.patch_embed.proj", width, 3 * v.patch_size**2) | {"vision.norm.weight": (width,)}
    shapes |= linear("aligner.w1", c.hidden_size, width * v.downsample_ratio**2)
    shapes |= linear("aligner.w2", c.hidden_size, c.hidden_size)
    layer = linear("attn.wqkv", 3 * width, width) | linear("attn.wo", width, width)
    layer |= {
        "mlp.w1.weight": (2 * v.intermediate_size, width),
        "mlp.w2.weight": (width, v.intermediate_size),
    }
    layer |= {"norm1.weight": (width,), "norm2.weight": (width,)}
    for index in range(v.num_hidden_layers):
        shapes |= under(f"vision.blocks.{index}", layer)
    return shapes
