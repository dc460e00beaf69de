import sys
from pathlib import Path

from setuptools import setup

entry_points = {"torch_dynamo_backends": ["torch_ext = torch_ext.graph.compile:backend"]}
if Path("_torch_ext_autoload.py").exists():
    entry_points["torch.backends"] = ["torch_ext = _torch_ext_autoload:register"]

if "sdist" in sys.argv and "bdist_wheel" not in sys.argv:
    setup(entry_points=entry_points)  # Packing the sources needs no torch.
else:
    from torch_ext_build.command import BuildExtension, extension

    setup(
        ext_modules=[extension()], cmdclass={"build_ext": BuildExtension}, entry_points=entry_points
    )
