"""bitsandbytes, whose 8-bit AdamW runs on a GPU."""

import functools
import logging
import sys
from importlib import import_module
from typing import Any


@functools.cache
def bitsandbytes() -> Any:
    """The module. Import it no other way.

    On a CPU with AVX512-BF16 its import has `kernels` fetch unpinned native code from the hub and load it,
    for a 4-bit product that we never use. So that package is hidden meanwhile.
    """
    modules: dict[str, Any] = sys.modules
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    imported, modules["kernels"] = modules.get("kernels"), None
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if imported:
            modules["kernels"] = imported
