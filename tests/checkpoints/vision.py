"""Vision-language models, each with a byte tokenizer and a processor that makes few patches."""

# ruff: noqa: C408

from pathlib import Path
from types import SimpleNamespace

import torch

from tests.checkpoints import families, pretrained
from tests.checkpoints.files import read, write
from tests.checkpoints.tensors import linear, random_tensors, seeded, under

QWEN_TOKENS = dict(
    image_token="<|image_pad|>",
    video_token="<|video_pad|>",
    vision_start_token="<|vision_start|>",
    vision_end_token="<|vision_end|>",
)
QWEN = dict(
    tokens=QWEN_TOKENS,
    placeholder="<|vision_start|><|image_pad|><|vision_end|>",
    processor="Qwen3VLProcessor",
    image_processor=(
        "Qwen2VLImageProcessor",
        dict(patch_size=16, size=dict(shortest_edge=4096, longest_edge=16384)),
    ),
    video_processor=("Qwen3VLVideoProcessor", dict(size=dict(shortest_edge=4096, longest_edge=32768))),
)
QWEN_TOWER = dict(depth=2, hidden_size=128, num_heads=4, intermediate_size=448, out_hidden_size=256)
QWEN3_TOWER = dict(QWEN_TOWER, num_position_embeddings=16)
QWEN3_ROPE = dict(rope_parameters=dict(families.MROPE, mrope_section=[6, 5, 5]))
TOWER = dict(
    num_hidden_layers=2,
    hidden_size=128,
    num_attention_heads=4,
    intermediate_size=448,
    image_size=56,
    patch_size=14,
)


def family(model_type, text, vision, **inputs):
    """Overrides go to the language model, except for `vision_config`."""
    return text | {"vision_config": vision, "whole": {"model_type": model_type, **inputs}}


def text(name, **changes):
    return families.FAMILIES[name] | changes


FAMILIES = {
    "qwen2_5_vl": family(
        "qwen2_5_vl",
        text(
            "qwen2",
            model_type="qwen2_5_vl_text",
            rope_parameters=dict(rope_type="default", mrope_section=[4, 6, 6]),
        ),
        dict(QWEN_TOWER, patch_size=16, window_size=64, fullatt_block_indexes=[1]),
        **QWEN
        | dict(
            processor="Qwen2_5_VLProcessor",
            video_processor=("Qwen2VLVideoProcessor", QWEN["image_processor"][1]),
        ),
    ),
    "qwen2_vl": family(  # its config calls the tower's width `embed_dim`, and leaves the MLP's to a ratio
        "qwen2_vl",
        text(
            "qwen2",
            model_type="qwen2_vl_text",
            rope_parameters=dict(rope_type="default", mrope_section=[4, 6, 6]),
        ),
        dict(depth=2, embed_dim=192, hidden_size=256, num_heads=6, mlp_ratio=2, patch_size=16),
        **QWEN
        | dict(
            processor="Qwen2VLProcessor",
            video_processor=("Qwen2VLVideoProcessor", QWEN["image_processor"][1]),
        ),
    ),
    "qwen3_vl": family(
        "qwen3_vl",
        text("qwen3", model_type="qwen3_vl_text", **QWEN3_ROPE),
        dict(QWEN3_TOWER, deepstack_visual_indexes=[0]),
        **QWEN,
    ),
    "qwen3_vl_moe": family(
        "qwen3_vl_moe",
        text("qwen3_moe", model_type="qwen3_vl_moe_text", **QWEN3_ROPE),
        dict(QWEN3_TOWER, deepstack_visual_indexes=[0]),
        **QWEN,
    ),
    "qwen3_5_vl": family("qwen3_5", text("qwen3_5"), QWEN3_TOWER, **QWEN),
    "qwen3_5_moe_vl": family("qwen3_5_moe", text("qwen3_5_moe"), QWEN3_TOWER, **QWEN),
    "gemma3_vl": family(
        "gemma3",
        text("gemma3"),
        dict(TOWER, vision_use_head=False),
        config=dict(mm_tokens_per_image=4),
        tokens=dict(
            boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
        ),
        other_tokens=["\n" * count for count in (1, 2, 3, 4)],
        placeholder="<start_of_image>",
        processor="Gemma3Processor",
        processor_options=dict(image_seq_length=4),
        image_processor=("Gemma3ImageProcessor", dict(size=dict(height=56, width=56))),
    ),
    "llama4_vl": family(
        "llama4",
        text("llama4"),
        dict(
            TOWER,
            intermediate_size=512,
            vision_output_dim=448,
            projector_input_dim=448,
            projector_output_dim=448,
        ),
        tokens=dict(boi_token="<|image_start|>", eoi_token="<|image_end|>", image_token="<|patch|>"),
        other_tokens=["<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"],
        placeholder="<|image|>",
        processor="Llama4Processor",
        image_processor=("Llama4ImageProcessor", dict(size=dict(height=56, width=56), max_patches=2)),
    ),
    "internvl": family(  # needs trust_remote_code, as the real ones do
        "internvl_chat",
        text("qwen2", model_type="qwen2", architectures=["Qwen2ForCausalLM"]),
        dict(
            TOWER,
            qkv_bias=True,
            qk_normalization=True,
            norm_type="rms_norm",
            layer_norm_eps=1e-6,
            hidden_act="gelu",
            initializer_factor=1.0,
        ),
        config=dict(
            architectures=["InternVLChatModel"],
            auto_map={"AutoConfig": "configuration.Config"},
            downsample_ratio=0.5,
            dynamic_image_size=True,
            force_image_size=None,
            min_dynamic_patch=1,
            max_dynamic_patch=2,
            ps_version="v2",
            select_layer=-1,
            use_thumbnail=True,
        ),
        other_tokens=["<img>", "</img>", "<IMG_CONTEXT>"],
        placeholder="<image>",
    ),
}
INTERNVL_CONFIG = """from transformers import AutoConfig, PreTrainedConfig


class Config(PreTrainedConfig):
    model_type = "internvl_chat"

    def __init__(self, llm_config=None, vision_config=None, **settings):
        super().__init__(**settings)
        self.llm_config = AutoConfig.for_model(**llm_config or {"model_type": "qwen2"})
        self.vision_config = PreTrainedConfig(**vision_config or {})
"""


def image_prompt(name):
    """A prompt for vLLM with a random image of 96 x 64 pixels."""
    from PIL import Image

    pixels = torch.randint(256, (64, 96, 3), dtype=torch.uint8, generator=seeded("image"))
    prompt = f"See {FAMILIES[name]['whole']['placeholder']} and say"
    return {"prompt": prompt, "multi_modal_data": {"image": Image.fromarray(pixels.numpy())}}


def save(folder, settings):
    import transformers

    whole, vision = settings.pop("whole"), settings.pop("vision_config")
    tokens = whole.get("tokens", {})
    tokenizer = byte_tokenizer(tokens, whole.get("other_tokens", []))
    config = {"model_type": whole["model_type"], "vision_config": vision, **whole.get("config", {})}
    if "processor" not in whole:
        tokenizer.save_pretrained(folder)
        return save_internvl(folder, config, settings)
    parts = {
        role: getattr(transformers, whole[role][0])(**whole[role][1])
        for role in ("image_processor", "video_processor")
        if role in whole
    }
    processor = getattr(transformers, whole["processor"])
    processor(tokenizer=tokenizer, **parts, **whole.get("processor_options", {})).save_pretrained(folder)
    suffix = "id" if tokens == QWEN_TOKENS else "index"
    config |= {f"{role}_{suffix}": tokenizer.convert_tokens_to_ids(token) for role, token in tokens.items()}
    config["text_config"] = pretrained.config(settings).to_dict()
    pretrained.save(folder, config, "AutoModelForImageTextToText")
    config, tensors = read(folder)
    write(folder, config, dict(as_published(config["model_type"], *item) for item in tensors.items()))


def as_published(model_type, name, tensor):
    """In these two respects transformers does not save what it loads."""
    if model_type == "gemma3":
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
    return name, tensor.mT if model_type == "qwen3_vl_moe" and ".experts." in name else tensor


def byte_tokenizer(named, others):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    tokenizer.add_special_tokens(others)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
    )


def save_internvl(folder, config, language):
    pretrained.save(folder, language)
    language, tensors = read(folder)
    v = SimpleNamespace(**config["vision_config"])
    width, hidden = v.hidden_size, language["hidden_size"]
    layer = linear("attn.qkv", 3 * width, width) | linear("attn.proj", width, width)
    layer |= linear("mlp.fc1", v.intermediate_size, width) | linear("mlp.fc2", width, v.intermediate_size)
    norms = ["norm1", "norm2", *(["attn.q_norm", "attn.k_norm"] if v.qk_normalization else [])]
    layer |= dict.fromkeys(["ls1", "ls2", *(f"{norm}.weight" for norm in norms)], (width,))
    tower = {
        "embeddings.class_embedding": (1, 1, width),
        "embeddings.position_embedding": (1, (v.image_size // v.patch_size) ** 2 + 1, width),
        "embeddings.patch_embedding.weight": (width, 3, v.patch_size, v.patch_size),
        "embeddings.patch_embedding.bias": (width,),
    }
    for index in range(v.num_hidden_layers):
        tower |= under(f"encoder.layers.{index}", layer)
    projector = {"0.weight": (4 * width,), "0.bias": (4 * width,)}
    projector |= linear("1", hidden, 4 * width) | linear("3", hidden, hidden)
    tensors = under("language_model", tensors) | random_tensors(
        under("vision_model", tower) | under("mlp1", projector)
    )
    Path(folder, "configuration.py").write_text(INTERNVL_CONFIG)
    write(folder, config | {"llm_config": language}, tensors)
