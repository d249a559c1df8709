"""Write the sweeps' results into the support page, between its markers."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]

# The classes of which a tiny checkpoint is tested, and its formats besides the plain one.
# docs/support.md explains the words.
_UNQUANTIZED = """MistralForCausalLM Qwen2ForCausalLM Gemma3ForCausalLM Phi3ForCausalLM GraniteForCausalLM
Cohere2ForCausalLM Olmo2ForCausalLM MixtralForCausalLM DeepseekV2ForCausalLM Glm4MoeForCausalLM
MiniMaxM2ForCausalLM Qwen3NextForCausalLM Qwen3_5MoeForCausalLM NemotronHForCausalLM
GraniteMoeHybridForCausalLM Qwen2_5_VLForConditionalGeneration Qwen3VLForConditionalGeneration
Qwen3_5ForConditionalGeneration Gemma3ForConditionalGeneration Llama4ForConditionalGeneration"""
ENGINE = {
    **dict.fromkeys(_UNQUANTIZED.split(), ()),
    **dict.fromkeys(("Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"), ("fp8",)),
    "LlamaForCausalLM": ("awq",),
    "GptOssForCausalLM": ("mxfp4",),
}
LOCKSTEP = {
    **dict.fromkeys(("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"), ("fp8",)),
    **dict.fromkeys(("DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM"), ("fp8",)),
}
# Only the language model inside these has run.
LANGUAGE_MODEL = (
    "Gemma4ForConditionalGeneration",
    "KimiK25ForConditionalGeneration",
    "KimiK3ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)


def format_of(model: Path) -> str | None:
    config = json.loads((model / "config.json").read_bytes())
    declared = config.get("quantization_config") or config.get("text_config", {}).get("quantization_config")
    if (model / "hf_quant_config.json").exists():
        return "modelopt"
    return declared and declared["quant_method"]


def verified(model: Path) -> str:
    """The evidence of exactness that there is for the model's own class and format."""
    (architecture, *_), format = (
        json.loads((model / "config.json").read_bytes())["architectures"],
        format_of(model),
    )
    for level, classes in (("engine", ENGINE), ("lockstep", LOCKSTEP)):
        if architecture in classes:
            return f"{level}, unquantized" if format and format not in classes[architecture] else level
    if architecture in LANGUAGE_MODEL:
        return "engine, text only" + ", unquantized" * bool(format)
    return "none"


def write_starts(
    page: Path,
    models: Sequence[Path],
    sizes: Mapping[str, Sequence[int]],
    cells: Mapping[tuple[str, str, int], Row],
) -> None:
    def starts(model: Path, gpu: str) -> str:
        results = {tp: cells[model.name, gpu, tp]["result"] for tp in sizes[gpu]}
        if len(kinds := set(results.values())) == 1:
            return {"yes": "all", "no": "none"}.get(*kinds, "not checked")
        yes, no, unchecked = (
            ", ".join(str(tp) for tp in results if results[tp] == kind)
            for kind in ("yes", "no", "not checked")
        )
        summary = f"not {no}" if no and len(no) < len(yes) and not unchecked else yes and f"only {yes}"
        return "; ".join(filter(None, [summary, unchecked and f"not checked at {unchecked}"]))

    counts = Counter(cells[m.name, gpu, tp]["result"] for m in models for gpu in sizes for tp in sizes[gpu])
    summary = (
        f"Of {counts.total():,} cells, {counts['yes']:,} start, {counts['no']} do not, "
        f"and {counts['not checked']} are not checked."
    )
    rows = ([_name(m), format_of(m) or "", verified(m), *(starts(m, gpu) for gpu in sizes)] for m in models)
    _write(page, "starts", summary, ["Model", "Format", "Exact", *sizes], rows)


def write_weights(
    page: Path, models: Sequence[Path], sizes: Sequence[int], cells: Mapping[tuple[str, int], Row]
) -> None:
    rows = [[_name(model), *(_share(cells, model.name, tp) for tp in sizes)] for model in models]
    results = [text for row in rows for text in row[1:]]
    summary = (
        f"{len(results) - results.count('no')} of {len(results)} cells build; "
        f"in {results.count('=')} of them the split is stock vLLM's."
    )
    _write(page, "weights", summary, ["Model", *map(str, sizes)], rows)


def _share(cells: Mapping[tuple[str, int], Row], model: str, tp: int) -> str:
    """The largest rank over an even split of all that stock vLLM does not repeat at every size."""
    row = cells[model, tp]
    if "error" in row:
        return "no"
    if row["layout"] == "stock":
        return "="
    whole = cells[model, 1]["weight_bytes"]
    stock = {n: each for (name, n), each in cells.items() if name == model and each.get("layout") == "stock"}
    surplus = [(n * each["weight_bytes"] - whole) / (n - 1) for n, each in stock.items() if n > 1]
    repeated = max(0, min(surplus, default=0))
    percent = round(100 * row["weight_bytes"] / (repeated + (whole - repeated) / tp))
    return f"**{percent}**" if percent > 110 else str(percent)


def _name(model: Path) -> str:
    return model.name.split("--")[-1]


def _write(page: Path, marker: str, summary: str, header: list[str], rows: Iterable[list[str]]) -> None:
    lines = [summary, "", *(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])]
    between = rf"(?<=<!-- {marker} -->\n).*(?=<!-- end of {marker} -->)"
    page.write_text(re.sub(between, lambda _: "\n".join(lines) + "\n", page.read_text(), flags=re.DOTALL))
