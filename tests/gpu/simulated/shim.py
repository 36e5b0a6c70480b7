"""Importing this builds and loads shim.cpp. That must precede torch's import, which looks for CUDA only once."""

import ctypes
import hashlib
import os
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path


def _built():
    source, torch = Path(__file__).with_suffix(".cpp"), Path(util.find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch} {metadata.version('torch')}".encode()).hexdigest()
    library = source.parent / "__pycache__" / f"shim-{key[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, *flags, "-o", partial], check=True)
        partial.replace(library)
    return library


if "torch" in sys.modules:
    raise RuntimeError("the simulated GPU must be loaded before torch; see tests/gpu/plugin.py")
ctypes.CDLL(str(_built()))
os.environ["TRITON_INTERPRET"] = "1"
