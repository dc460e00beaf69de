import re
import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "transformers_model.py"


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
def test_mamba2_gives_the_same_outputs_on_our_kernels(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")  # It compares the outputs itself.
    calls = dict(re.findall(r"(\w+): same outputs, with (\d+) calls", capsys.readouterr().out))
    assert calls.keys() == {"override", "compiled"}
    assert "0" not in calls.values()
