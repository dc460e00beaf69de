"""CONTRIBUTING.md says that a scan with a part left out does not compile."""

import re
import subprocess
from pathlib import Path

import pytest
from torch.utils import cpp_extension

from torch_ext._compat.version import TORCH

CSRC = Path(__file__).parents[2] / "csrc"
PARTS = {
    "signature": """Scan() : ScanOp({"scan(Tensor x, SymInt dim) -> Tensor", {"x"}, ScanKind::Sum,
                                    std::nullopt, ScanSignature::kKeepsDtype}) {}""",
    "result_type": "at::ScalarType result_type(const ScanCall&) const override;",
    "saves": "ScanSaves saves(const ScanCall&, const ScanMask&) const override;",
    "backward": """ScanTensors backward(const ScanCall&, const ScanResult&, const ScanResult&,
                                        const ScanMask&) const override;""",
    "tangent": """ScanResult tangent(const ScanCall&, const ScanResult&,
                                     const ScanTensors&) const override;""",
}


@pytest.mark.slow
def test_each_part_of_a_scan_is_required():
    source = '#include "ops/scan/shared/op.h"\nusing namespace torch_ext;\n'
    for missing in ["nothing", *PARTS]:
        body = "\n".join(text for part, text in PARTS.items() if part != missing)
        source += f"namespace without_{missing} {{ struct Scan : ScanOp {{ {body} }};\n"
        source += "const RegisteredScan<Scan> scan; }\n"
    command = ["c++", f"-std=c++{20 if TORCH >= (2, 11) else 17}", "-fsyntax-only", f"-I{CSRC}"]
    command += [f"-isystem{path}" for path in cpp_extension.include_paths()]
    result = subprocess.run([*command, "-xc++", "-"], input=source, capture_output=True, text=True)
    assert set(re.findall(r"without_(\w+)::Scan", result.stderr)) == set(PARTS), result.stderr
