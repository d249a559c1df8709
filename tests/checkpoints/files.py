"""Read and write checkpoint folders that last as long as the process."""

import json
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

ROOT = tempfile.TemporaryDirectory(prefix="tiny-checkpoints-")


def new_folder(name):
    return tempfile.mkdtemp(prefix=f"{name}-", dir=ROOT.name)


def read(folder):
    """A checkpoint's config and tensors."""
    return json.loads(Path(folder, "config.json").read_text()), load_file(Path(folder, "model.safetensors"))


def write(folder, config, tensors):
    Path(folder, "config.json").write_text(json.dumps(config, indent=1))
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    return folder


def derive(folder, suffix, config, tensors):
    """A copy of a checkpoint with another config and other tensors."""
    copy = new_folder(f"{Path(folder).name}-{suffix}")
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    return write(copy, config, tensors)
