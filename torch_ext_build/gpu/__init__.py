"""Chooses the GPU toolchain. Each vendor's module finds its own, or says why it cannot."""

from torch_ext_build import BuildError
from torch_ext_build.gpu import cuda, dtk, rocm
from torch_ext_build.gpu.toolchain import Toolchain, ToolkitMissing, TorchFlavour

VENDORS = {"cuda": cuda.find, "hip": rocm.find, "dtk": dtk.find}


def choose(setting: str, flavour: TorchFlavour) -> tuple[Toolchain | None, str]:
    """The toolchain for a value of TORCH_EXT_GPU, if any, and a sentence on that choice."""
    setting = setting.strip().lower() or "auto"
    if setting == "none":
        return None, "TORCH_EXT_GPU is none"
    if setting in VENDORS:
        toolchain = VENDORS[setting](flavour)
    elif setting != "auto":
        raise BuildError(f"TORCH_EXT_GPU is {setting}; choose auto, {', '.join(VENDORS)} or none")
    elif not (flavour.cuda or flavour.hip):
        return None, f"torch is {flavour}"
    else:
        vendor = "dtk" if dtk.is_present() else "hip" if flavour.hip else "cuda"
        try:
            toolchain = VENDORS[vendor](flavour)
        except ToolkitMissing as error:
            # PyPI's torch is a CUDA build, also on machines that will never have a GPU.
            return None, error.cause
    return toolchain, f"{toolchain.root}, for {', '.join(toolchain.architectures)}"
