import sys

from setuptools import setup

from torch_ext_build import metadata, releases

if "sdist" in sys.argv and "bdist_wheel" not in sys.argv:
    # Packing the sources needs no torch.
    setup(**metadata.setup_arguments(releases.REQUIREMENT, releases.NEWEST))
else:
    from torch_ext_build import command

    setup(**command.setup_arguments())
