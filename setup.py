import sys

from setuptools import setup

if "sdist" in sys.argv and "bdist_wheel" not in sys.argv:
    setup()  # Packing the sources needs no torch.
else:
    from torch_ext_build.command import BuildExtension, extension

    setup(ext_modules=[extension()], cmdclass={"build_ext": BuildExtension})
