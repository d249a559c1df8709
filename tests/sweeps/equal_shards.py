"""Find the code in vLLM that may assume equal shards, outside constructors and the other platforms.

    python -m tests.sweeps.equal_shards > tests/sweeps/equal_shards.txt

Do that only after reading each new hit, and giving it a verdict in `verdicts.py`.
"""

import ast
import importlib.util
import re
from collections import Counter
from pathlib import Path

REVIEWED = Path(__file__).with_suffix(".txt")
ELSEWHERE = re.compile(r"rocm|aiter|xpu|/amd/|/cpu|cpu_|/tpu|^(benchmarks|entrypoints|third_party)/")
SIZE = re.compile(r"(?<!cp_)(?<![a-z])(tp|[te]p_size|tp_world|tensor_parallel_size|world_size|num_ranks)$")
RANK = re.compile(r"(^|_)([te]p_rank|tensor_model_parallel_rank|rank_in_group)$|^_?rank$")
WIDTH = re.compile("head|intermediate|hidden|dim|width|partition|vocab|group")
DIVIDERS = ("divide", "cdiv", "chunk", "tensor_split", "split_tensor_along_last_dim")
LAYER = re.compile(r"\w*Parallel(Linear\w*|Embedding|LMHead)|FusedMoEFactory")


def name_of(node):
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "id", None) or getattr(node, "attr", "")


def mentions(node, pattern):
    if isinstance(node, ast.BinOp):
        return mentions(node.left, pattern) or mentions(node.right, pattern)
    return bool(pattern.search(name_of(node)))


def is_hit(node, in_model):
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Div):  # size // tp
        return mentions(node.right, SIZE)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):  # rank x local size, local size x tp
        return mentions(node, RANK) or (mentions(node, SIZE) and bool(WIDTH.search(ast.unparse(node))))
    if not isinstance(node, ast.Call):
        return False
    name = name_of(node)
    if name in DIVIDERS:
        return any(mentions(given, SIZE) for given in [*node.args, *(k.value for k in node.keywords)])
    if in_model and re.search("(?<!^sp_)(all_gather|reduce_scatter)", name):  # of anything but tokens
        return not re.search(r"(, |dim=)0[,)]", ast.unparse(node))
    return "all_to_all" in name or bool(LAYER.fullmatch(name))  # an exchange, or a layer that may be late


def functions(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name, child
        else:
            yield from functions(
                child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix
            )


def hits(path, source):
    """Lines of a file, a function and the number of its hits."""
    in_model, counts = re.search("models/|layers/|attention", path), Counter()
    for name, function in functions(ast.parse(source)):
        if function.name != "__init__":
            counts[name] += sum(is_hit(node, in_model) for node in ast.walk(function))
    return [f"{path} {name} {count}" for name, count in counts.items() if count]


def scan():
    root = Path(importlib.util.find_spec("vllm").origin).parent
    paths = sorted(str(file.relative_to(root)) for file in root.rglob("*.py"))
    return [
        hit for path in paths if not ELSEWHERE.search(path) for hit in hits(path, (root / path).read_text())
    ]


if __name__ == "__main__":
    print("\n".join(scan()))
