from pathlib import Path

from setuptools import setup

from torch_ext_build.command import BuildExtension, extension

entry_points = {"torch_dynamo_backends": ["torch_ext = torch_ext.graph.compile:backend"]}
if Path("_torch_ext_autoload.py").exists():
    entry_points["torch.backends"] = ["torch_ext = _torch_ext_autoload:register"]

setup(ext_modules=[extension()], cmdclass={"build_ext": BuildExtension}, entry_points=entry_points)
