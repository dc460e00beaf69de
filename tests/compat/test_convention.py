import re
from pathlib import Path

import pytest
from torch.torch_version import TorchVersion

import torch_ext
from torch_ext._compat.version import release

PACKAGE = Path(torch_ext.__file__).parent


@pytest.mark.parametrize("version", ["2.11.0", "2.11.1+cpu", "2.11.0a0+abc", "2.11.0.dev20260101"])
def test_every_build_of_a_release_counts_as_it(version):
    assert release(version) == (2, 11)


def test_torch_still_sorts_a_vendors_build_below_its_release():
    assert TorchVersion("2.11.0a0+abc") < "2.11"


def test_versions_are_compared_in_one_place():
    comparison = re.compile(r"__version__\s*[<>]|[<>]=?\s*torch\.__version__")
    assert [path for path in PACKAGE.rglob("*.py") if comparison.search(path.read_text())] == []


def test_each_subject_names_the_releases_that_need_it():
    subjects = [path for path in (PACKAGE / "_compat").rglob("*.py") if path.stem != "__init__"]
    assert subjects
    assert [path for path in subjects if "\nNeeded for: " not in path.read_text()] == []
