from tests.support.lensing_inputs import (  # noqa: F401
    lensing_directory,
    lensing_files,
    strong_gravity,
)
