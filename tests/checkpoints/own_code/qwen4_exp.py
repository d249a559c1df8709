"""Qwen3.8-Flash-Next: delta nets, sparse attention on two KV heads, and an n-gram table in parts."""

# ruff: noqa: C408

from tests.checkpoints.own_code import parts
from tests.checkpoints.own_code.parts import HIDDEN
from tests.checkpoints.tensors import under

HEADS, KV_HEADS, HEAD, INDEX_HEADS = 4, 2, 256, 2
KEY_HEADS, VALUE_HEADS, STATE = 4, 4, 32
STREAMS, LOW_RANK, WIDTH = 4, 32, 256
TABLE_PARTS, TABLE_ROWS, NGRAM_HEADS = 4, 512, 4  # four primes from 101, rounded up to a multiple of 128
LAYERS = ["linear_attention", "full_attention", "linear_attention", "full_attention"]
CONFIG = dict(
    architectures=["Qwen4ExpForConditionalGeneration"],
    model_type="qwen4_exp",
    text_config=dict(
        parts.COMMON,
        num_hidden_layers=len(LAYERS),
        mtp_num_hidden_layers=1,
        layer_types=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD,
        rope_parameters=dict(
            rope_type="default",
            rope_theta=1e4,
            partial_rotary_factor=0.25,
            mrope_interleaved=True,
            mrope_section=[11, 11, 10],
        ),
        indexer_n_heads=INDEX_HEADS,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=2048,
        indexer_compress_ratio=4,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=VALUE_HEADS,
        linear_key_head_dim=STATE,
        linear_value_head_dim=STATE,
        output_gate_type="sigmoid",
        hc_count=STREAMS,
        hc_lowrank=LOW_RANK,
        ple_layer_ids=[1],
        heads_per_ngram=NGRAM_HEADS // 2,
        ngram_vocab_size_base=100,
        split_ngram_parts=TABLE_PARTS,
        num_experts=parts.EXPERTS,
        moe_intermediate_size=WIDTH,
        shared_expert_intermediate_size=WIDTH,
    ),
    vision_config=dict(depth=1, hidden_size=128, num_heads=4, intermediate_size=256, out_hidden_size=HIDDEN),
)
WIDE = STREAMS * HIDDEN


def mixer():
    table = parts.weights(input_mix_weight_down=(LOW_RANK, WIDE), input_mix_weight_up=(WIDE, LOW_RANK))
    return table | parts.weights(block_inject_weight=(STREAMS, WIDE)) | parts.norms("hc_norm", width=WIDE)


def delta_net():
    channels, values = (2 * KEY_HEADS + VALUE_HEADS) * STATE, VALUE_HEADS * STATE
    rows = dict(in_proj_qkv=channels, in_proj_z=values, in_proj_b=VALUE_HEADS, in_proj_a=VALUE_HEADS)
    table = parts.weights(**{name: (size, HIDDEN) for name, size in rows.items()})
    table |= parts.weights(conv1d=(channels, 1, 4), out_proj=(HIDDEN, values), norm=(STATE,))
    return under("linear_attn", table | dict.fromkeys(("A_log", "dt_bias"), (VALUE_HEADS,)))


def attention():
    table = parts.attention(2 * HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD, HEADS * HEAD)
    indexer = parts.weights(index_qk_proj=((INDEX_HEADS + 1) * 128, HIDDEN))
    indexer |= parts.norms("q_layernorm", "k_layernorm", width=128)
    return under("self_attn", table | parts.norms("q_norm", "k_norm", width=HEAD) | under("indexer", indexer))


def ngrams():
    shards = {
        f"shard_{part}": (TABLE_ROWS // TABLE_PARTS, HIDDEN // NGRAM_HEADS) for part in range(TABLE_PARTS)
    }
    table = parts.weights(key_proj=(WIDE, HIDDEN), value_proj=(HIDDEN, HIDDEN), conv1d=(WIDE, 1, 4))
    table |= parts.norms("norm_key", "norm_query", "norm_conv", width=WIDE)
    return table | under("ple_embedding.ngram_embedding", parts.weights(**shards))


def layer(kind):
    moe = parts.experts(WIDTH) | under("shared_expert", parts.mlp(WIDTH))
    moe |= parts.weights(shared_expert_gate=(1, HIDDEN))
    table = (delta_net() if kind == "linear_attention" else attention()) | under("mlp", moe)
    return table | under("attn_hyper_connection", mixer()) | under("mlp_hyper_connection", mixer())


def shapes():
    model = under("hyper_connection_mixer", mixer()) | under("layers.0.ple", ngrams())
    for index, kind in enumerate(LAYERS):
        model |= under(f"layers.{index}", layer(kind))
    draft = under("hyper_connection_mixer", mixer()) | under("layers.0", layer("full_attention"))
    draft |= parts.weights(fc_embedding=(HIDDEN, HIDDEN), fc_hidden=(HIDDEN, HIDDEN))
    draft |= parts.weights(pre_fc_norm_embedding=(HIDDEN,), pre_fc_norm_hidden=(WIDE,))
    prefix = "model.language_model"
    return parts.vocabulary(prefix) | under(prefix, model) | under("mtp", draft)
