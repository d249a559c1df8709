"""Write a sweep's results into the support page, between its two markers."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Cells = Mapping[tuple[str, int], Mapping[str, Any]]

# How far the tests verify each text model type. docs/support.md explains the words.
VERIFIED = {
    "engine": """llama granitemoe
        mistral qwen2 qwen3 gemma2 gemma3_text phi3 granite cohere2 olmo2 olmo3 mixtral qwen2_moe
        qwen3_moe deepseek_v2 deepseek_v3 kimi_k2 glm4_moe gpt_oss llama4_text olmoe minimax_m2 qwen3_next
        qwen3_5_text qwen3_5_moe_text nemotron_h granitemoehybrid gemma4_text qwen2_5_vl qwen3_vl_text""",
    "loaders": "deepseek_v32 glm_moe_dsa deepseek_v4 deepseek_v41_text kimi_linear",
}


def verified(model: Path) -> str:
    config = json.loads((model / "config.json").read_bytes())
    model_type = config.get("text_config", config).get("model_type")
    return next((level for level, types in VERIFIED.items() if model_type in types.split()), "built")


def cell(cells: Cells, model: str, tp: int) -> str:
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


def write_table(page: Path, models: Sequence[Path], sizes: Sequence[int], cells: Cells) -> None:
    rows = [["Model", "Verified", *map(str, sizes)], ["---"] * (2 + len(sizes))]
    rows += [
        [m.name.split("--")[-1], verified(m), *(cell(cells, m.name, tp) for tp in sizes)] for m in models
    ]
    results = [text for row in rows[2:] for text in row[2:]]
    lines = [
        f"{len(results) - results.count('no')} of {len(results)} cells build and pass KV cache planning; "
        f"{results.count('=')} of them need nothing from the plugin.",
        "",
        *(f"| {' | '.join(row)} |" for row in rows),
    ]
    between = r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)"
    page.write_text(re.sub(between, lambda _: "\n".join(lines) + "\n", page.read_text(), flags=re.DOTALL))
