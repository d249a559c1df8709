"""Make any config tiny, by what its keys are called. Heads keep their size, and so rotary embeddings do."""

import re

HIDDEN = ("hidden_size", "n_embd", "d_model", "dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
DEPTHS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
VOCABULARY, WIDTH = 443, 448  # neither 3 nor 5 divides the width, or the vocabulary once it is padded
TOWER = re.compile("vision|visual|audio|speech|sound|encoder|projector|talker|code2wav|token2wav")

# By a key's pattern: what it becomes.
SIZES = {
    r"(padded_|unpadded_|org_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"n_inner|d_ff|(\w*(intermediate|ffn|ff|mlp|expert)_(hidden_)?(size|dim)(_mlp)?)": WIDTH,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|num_expert_groups?|first_k_dense_replace|num_dense_layers": 1,
    r"linear_num_key_heads|(mamba_)?n_groups": 2,
    r"linear_num_value_heads": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers|mtp_num_hidden_layers": 0,
    r"(ssm_|mamba_d_)?state(_size)?|(mamba_)?chunk_size": 16,
    r"q_lora_rank": 128,
}
# For a key that a model's code reads and no config class declares.
GUESSES = {
    r".*(eps|epsilon)": 1e-5,
    r".*(theta|base)": 1e4,
    r".*(scale|scaling|factor|multiplier|alpha)\w*": 1.5,
    r"scor(e|ing)_func": "sigmoid",
    r".*(_act|activation)\w*": "silu",
    r"(use|add|apply|is|enable)_\w+|.*(bias|norm)\w*": True,
    r".*(dropout|drop|_id)": 0,
    r".*(freq|step|interval|shared_experts?)": 1,
    r".*(seq_len|length|positions?)\w*": 256,
}


def shrunk(config, heads, kv_heads):
    """Towers keep their sizes. They are built, and not run."""
    config = {key: _part(key, value, heads, kv_heads) for key, value in config.items() if key != "auto_map"}
    config.pop("quantization_config", None)
    hidden, count, layers = (_first(config, keys) for keys in (HIDDEN, HEADS, DEPTHS))
    if not hidden:
        return {key: _token(key, value) for key, value in config.items()}
    new_hidden = heads * min(hidden // count, 128) if count and hidden % count == 0 else heads * 64

    def is_by_layer(key, value):
        is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
        return is_sequence and layers and layers <= len(value) <= layers + 3 and "token" not in key

    depth = min(layers or 2, 4 if any(is_by_layer(*item) for item in config.items()) else 2)

    def changed(key, value):
        if is_by_layer(key, value):
            kinds = _of_every_kind(value[:layers], depth)
            return kinds if isinstance(value, str) else [changed(key, each) for each in kinds]
        if key == "per_layer_config" and value:  # of the layers of the later kind, which now comes last
            return {str(depth - 1): {"head_dim": next(iter(value.values())).get("head_dim", 128)}}
        if type(value) is not int:
            return _token(key, value)
        if key in DEPTHS:
            return depth
        if key in HEADS or key.endswith("coder_attention_heads"):
            return heads
        if key == "num_attention_heads_per_layer":
            return heads if value == count else heads + kv_heads
        if re.fullmatch("num_(key_value|kv)_heads|multi_query_group_num|num_attention_groups", key):
            return heads if config.get("kv_lora_rank") else kv_heads
        if re.fullmatch(r"mamba_(n|num)_heads|mamba_d_ssm", key):
            return max(2, value * new_hidden // hidden)
        size = _lookup(SIZES, key)
        if size is not None and value:
            return min(size, value) if size < 8 else size
        if value in (hidden, 2 * hidden) and re.search("size|dim|n_embd|d_model", key):
            return value // hidden * new_hidden
        return _token(key, value)

    return {key: changed(key, value) for key, value in config.items()}


def guess(config, key):
    """A value for a key that this config lacks. None is a guess too."""
    if re.fullmatch(r"\w*(hidden_size|_dim|embd)", key) and not re.search("head|ff|mlp|expert", key):
        return _first(config, HIDDEN)
    if re.fullmatch(r"kv_channels|head_(dim|size)", key):
        return _first(config, HIDDEN) // _first(config, HEADS)
    if key in DEPTHS:
        return _first(config, DEPTHS)
    return _lookup(SIZES | GUESSES, key)


def _part(key, value, heads, kv_heads):
    is_language_model = isinstance(value, dict) and key.endswith("config") and not TOWER.search(key)
    return shrunk(value, heads, kv_heads) if is_language_model else value


def _of_every_kind(by_layer, depth):
    """The first layers, with the last of them replaced by any kinds that come later."""
    first = list(by_layer[:depth])
    later = [kind for index, kind in enumerate(by_layer) if kind not in by_layer[: max(index, depth)]]
    kept = first[: depth - len(later)] + later if len(later) < depth - 1 else first
    return "".join(kept) if isinstance(by_layer, str) else kept


def _token(key, value):
    if not re.search(r"token_(id|index)", key) or not value:
        return value
    return [each % VOCABULARY for each in value] if isinstance(value, list) else value % VOCABULARY


def _first(config, keys):
    return next((config[key] for key in keys if type(config.get(key)) is int), None)


def _lookup(table, key):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, key)), None)
