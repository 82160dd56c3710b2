"""The mocks that `bench.survey` measures, each made by the commands with default options."""

import contextlib
import functools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

import addgals_gpu as ag
from addgals_gpu.cli.commands import app

HSC_BANDS = {band: f"hsc2017-{band}" for band in "grizy"}
LEGACY_BANDS = {band: f"decamDR1-{band}" for band in "griz"} | {"w1": "wise2010-W1"}
COSMOS_BANDS = {"u": "u_megacam"} | {b: f"{b}_subaru" for b in "griz"} | {"k": "Ks_wircam"}

_HLISTS = {"0.00": "1.00000", "0.24": "0.80740"}


class SurveyMocks:
    """Catalogues of the run ``nbody/low`` in `data`. Files already in `directory` are reused.

    `default_model` replaces the program's default, and `z_max` is the end of the deep survey.
    """

    def __init__(
        self,
        data: Path,
        directory: Path,
        default_model: str | None = None,
        z_max: float = 3.0,
        seed_count: int = 6,
    ) -> None:
        self.data, self.directory = data.resolve(), directory.resolve()
        self.default_model, self.z_max = default_model, z_max
        self.seeds = range(seed_count)

    def get_snapshot_path(self, index: int) -> Path:
        """Return the particles of snapshot `index`, from 0 (z = 1.02) to 3 (z = 0)."""
        return self.data / f"nbody/low/snapdir_00{index}"

    def _get_halo_path(self, index: int) -> Path:
        return self.data / f"nbody/low/rockstar/hosts_{index}.list.gz"

    def _create_file(self, name: str, *arguments: object) -> Path:
        """Run the command of `arguments` with the output `name`, unless that file exists."""
        if not (path := self.directory / name).exists():
            output = [] if arguments[0] == "run" else ["-o", path]
            with contextlib.redirect_stdout(sys.stderr):
                app(list(map(str, [*arguments, *output])), standalone_mode=False)
        return path

    def match_abundances(self, redshift: str = "0.00", seed: int = 0) -> Path:
        """Return the output of step 1 of the walk-through."""
        hlist = self.data / f"nbody/high/hlist_{_HLISTS[redshift]}.list.gz"
        return self._create_file(f"sham_{redshift}_{seed}.h5", "sham", hlist, "--seed", seed)

    def _train_model(self) -> Path:
        arguments: list[object] = []
        for redshift in _HLISTS:
            particles = self.data / f"nbody/high/positions_z{redshift}.hdf5"
            arguments += ["--snapshot", particles, self.match_abundances(redshift)]
        return self._create_file("model.h5", "train", *arguments)

    def populate_boxes(self, model: str, index: int = 3, limit: float = -17) -> list[ag.Catalog]:
        """Return snapshot `index` with SEDs, to M_r < `limit`, for each seed.

        `model` is ``"trained"``, for that of the walk-through, or ``"default"``.
        """
        source = self._train_model() if model == "trained" else self.default_model
        options = ["--mag-limit", limit, *(["--model", source] if source else [])]
        catalogs = []
        for seed in self.seeds:
            name = f"{model}_{index}_{seed}.h5"
            common = "--halos", self._get_halo_path(index), "--seed", seed
            snapshot = self.get_snapshot_path(index)
            box = self._create_file(f"box_{name}", "populate", snapshot, *common, *options)
            catalogs.append(ag.read_catalog(self._create_file(name, "seds", box, *common)))
        return catalogs

    def _run_survey(
        self, name: str, z_max: float, bands: Iterable[object], **sky: Any
    ) -> ag.Catalog:
        build = {
            "snapshots": [str(self.get_snapshot_path(index)) for index in range(4)],
            "halos": [str(self._get_halo_path(index)) for index in range(4)],
        }
        config = {
            "output": f"{name}.h5",
            "simulations": [{"z_max": z_max, "build": build}],
            "galaxies": {"model": self.default_model},
            "sky": sky,
            "shapes": True,
            "observe": {"bands": list(map(str, bands))},
        }
        (path := self.directory / f"{name}.yaml").write_text(yaml.safe_dump(config))
        return ag.read_catalog(self._create_file(f"{name}.h5", "run", path))

    @functools.cached_property
    def deep(self) -> ag.Catalog:
        """0.9 deg² to `z_max`, with every galaxy brighter than 25 mag in g, r, i or z."""
        cosmos = [self.data / f"zcosmos/filters/{name}.res" for name in COSMOS_BANDS.values()]
        bands = *HSC_BANDS.values(), *LEGACY_BANDS.values(), *cosmos
        footprint = "ra=20:24,dec=25:25.25"
        return self._run_survey("deep", self.z_max, bands, footprint=footprint, apparent_limit=26.6)

    @functools.cached_property
    def wide(self) -> ag.Catalog:
        """14 deg² to z = 1.3, with every LRG and the bright members of clusters."""
        footprint = "ra=40:52,dec=14:15.2"
        bands = LEGACY_BANDS.values()
        return self._run_survey("wide", 1.3, bands, footprint=footprint, apparent_limit=22.8)
