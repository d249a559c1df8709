"""Each family's tiny checkpoint, written once a process."""

import functools
import json

from tests.checkpoints import deepseek_v4, families, kimi, pretrained, step, vision
from tests.checkpoints.files import new_folder

FAMILIES = families.FAMILIES | deepseek_v4.FAMILIES | kimi.FAMILIES | step.FAMILIES | vision.FAMILIES
WRITERS = {family: module.save for module in (deepseek_v4, kimi, step, vision) for family in module.FAMILIES}


def tiny(family, **overrides):
    """The folder of a seeded random checkpoint. Callers share it, so they must not change it.

    An override that is a dictionary, such as `vision_config`, is merged into the family's.
    """
    settings = {"model_type": family, **FAMILIES[family]}
    for key, value in overrides.items():
        settings[key] = settings.get(key, {}) | value if isinstance(value, dict) else value
    return _write(family, json.dumps(settings, sort_keys=True))


@functools.cache
def _write(family, settings):
    folder = new_folder(family)
    WRITERS.get(family, pretrained.save)(folder, json.loads(settings))
    return folder
