"""What an MLP may use between its projections, if ranks are to hold any run of its columns."""

_VLLM_ACTIVATIONS = """
    ActAndMulQuant FastGELU FatreluAndMul GELU GELUTanh GeluAndMul MulAndSilu NewGELU QuickGELU
    ReLUSquaredActivation SiluAndMul SiluAndMulWithClamp SituAndMul SwigluStepAndMul XIELU
    maybe_fused_act_quant
"""
_TRANSFORMERS_ACTIVATIONS = """
    AccurateGELUActivation ClippedGELUActivation FastGELUActivation GELUActivation LinearActivation
    MishActivation NewGELUActivation QuickGELUActivation SiLUActivation XIELUActivation
"""
_TORCH = """
    torch nn F functional Dropout Identity ReLU SiLU Sigmoid Tanh
    chunk clamp contiguous dropout dtype float gelu mul relu sigmoid silu square tanh to
"""
_OURS = "SparseGeluAcrossRanks"  # it sums over the ranks

# Of classes, functions and methods.
NAMES = frozenset(f"{_VLLM_ACTIVATIONS} {_TRANSFORMERS_ACTIVATIONS} {_TORCH} {_OURS}".split())

# Classes whose forward pass uses more than those, but not between the projections.
_MLPS = """
    BartDecoderLayer BertIntermediate FlashMLP Gemma3nLaurelBlock KimiMLP MBartDecoderLayer OPTDecoderLayer
"""
_PARTS_OF_TOWERS = """
    Cohere2VisionMultiModalProjector Cohere_VisionPatchMerger Cosmos3EdgePatchMerger DeepseekV4Aligner
    EVA2CLIPGLU Glm4vPatchMerger GraniteSpeechConformerFeedForward Lfm3VlMultiModalProjector
    LlavaOnevision2PatchMerger Mistral3MultiModalProjector MossAudioEncoderLayer Projector
    Qwen2AudioEncoderLayer Qwen3OmniMoeAudioEncoderLayer Qwen3_VisionPatchMerger
"""
MLPS = frozenset(f"{_MLPS} {_PARTS_OF_TOWERS}".split())
