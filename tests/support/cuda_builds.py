import re
from pathlib import Path

import gpukernels

FILES = sorted(Path(gpukernels.__file__).parent.glob("*.cu"))

DEFINES = {
    "fluxes.cu": [{"TEMPLATE_COUNT": 5}],
    "painting.cu": [{"ORDER": order} for order in (2, 3, 4)],
    "pairs.cu": [{"WEIGHTED": 0}, {"WEIGHTED": 1}],
}

_REAL_PARAMETER = re.compile(r"^KERNEL \w+\([^)]*\breal\b", re.MULTILINE)

BUILDS = [
    (file.name, real, defines)
    for file in FILES
    for real in (("f4", "f8") if _REAL_PARAMETER.search(file.read_text("utf-8")) else ("f4",))
    for defines in DEFINES.get(file.name, [{}])
]
