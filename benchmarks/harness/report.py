"""Show the rows of a contest as a table and a chart."""

from statistics import median

from rich import box
from rich.bar import Bar
from rich.console import Console
from rich.table import Column, Table

from harness.contest import Row

# By key: the title, and the unit that the figure is shown in.
FIGURES = {
    "output_tokens_per_s": ("Output tokens/s, KV-limited", 1),
    "short_output_tokens_per_s": ("Output tokens/s, short", 1),
    "time_to_first_token_ms": ("First token, ms", 1),
    "time_per_token_ms": ("Each next token, ms", 1),
    "kv_tokens": ("KV tokens", 1),
    "weight_bytes": ("Weights a rank, MiB", 2**20),
    "load_s": ("Loading weights, s", 1),
    "start_s": ("Whole start, s", 1),
}
CHARTED = ("output_tokens_per_s", "short_output_tokens_per_s", "kv_tokens")


def show(rows: list[Row]) -> None:
    console = Console(markup=False, highlight=False)
    if ran := [row for row in rows if "error" not in row]:
        console.print(_table(ran), *(_chart(ran, key) for key in CHARTED))
    for row in rows:
        print(f"{row['layout']}: {_verdict(row, ran)}")


def _table(rows: list[Row]) -> Table:
    columns = (Column(f"{row['layout']}\n{row['split']}", justify="right", overflow="fold") for row in rows)
    caption = (
        f"Medians, with half the range over repeats. Ratios are {rows[0]['layout']} over that column "
        "in the same repeat."
    )
    table = Table("", *columns, box=box.SIMPLE_HEAD, caption=caption)
    for key, (title, unit) in FIGURES.items():
        table.add_row(title, *(_number(row[key] / unit) + _spread(_samples(row, key)) for row in rows))
        if ratios := [_ratio(rows[0], row, key) for row in rows[1:]]:
            table.add_row("", "", *ratios, style="dim")
    return table


def _chart(rows: list[Row], key: str) -> Table:
    chart = Table.grid("", "", Column(justify="right"), padding=(0, 2))
    chart.title, chart.title_justify, chart.caption = FIGURES[key][0], "left", " "
    longest = max(row[key] for row in rows)
    for row in rows:
        chart.add_row(row["layout"], Bar(longest, 0, row[key], width=40), _number(row[key]))
    return chart


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _samples(row: Row, key: str) -> list[float]:
    return row["samples"].get(key, [row[key]])


def _ratio(first: Row, other: Row, key: str) -> str:
    ratios = [a / b for a, b in zip(_samples(first, key), _samples(other, key), strict=True)]
    return f"{median(ratios):.2f}x{_spread(ratios)}"


def _spread(samples: list[float]) -> str:
    return f" ±{(max(samples) - min(samples)) / 2 / median(samples):.0%}" if len(samples) > 1 else ""


def _verdict(row: Row, ran: list[Row]) -> str:
    if "error" in row:
        return f"did not run. {row['error']}"
    tokens = "the same greedy tokens as" if row["same_tokens"] else "other greedy tokens than"
    compared = (
        f"{tokens} {ran[0]['layout']}; log-probabilities {row['mean_logprob_gap']:.1g} apart on average."
    )
    parts = ["the reference for outputs." if row is ran[0] else compared]
    if not row["agrees"]:
        parts.append("It computes something else, so its figures do not count.")
    if not row["kv_limited"]:
        parts.append("The long workload did not fill its KV cache; set --kv-cache-memory-bytes lower.")
    return " ".join(parts)
