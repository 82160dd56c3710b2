"""Every option and every configuration key changes what a command does, or is rejected.

The tests walk the typer application and the pydantic schema, so a new option requires a case.
"""

import copy
import functools
import re
from dataclasses import fields

import pytest
import yaml

import addgals_gpu as ag
from addgals_gpu.pipeline import populate
from addgals_gpu.pipeline.config import create_schema
from addgals_gpu.pipeline.schema import list_keys
from tests.support.command_cases import list_parameters, record_outcome, write_inputs

# These commands, and the options of Hints, are walked beside their own tests.
OTHER_COMMANDS = {
    "stats",
    "report",
    "seds",
    "shapes",
    "fit-colours",
    "fit-population",
    "observe",
    "photoz",
    "surveys",
    "export",
    "doctor",
}
HINT_NAMES = [field.name for field in fields(ag.Hints)]

BOX = "populate ../snapshot.hdf5 --halos ../halos.list -o out.h5"
SKY = "populate ../cone.h5 -o sky --nside 1"
SKY_FILE = "populate ../cone.h5 -o out.h5"
SKY_TABLE = (
    "populate ../cone_table.fits --halos ../cone.h5 -o out.h5 "
    "--particle-mass {particle_mass} --cosmology {cosmology} --input-redshifts 0:0.011"
)
DENSITY = "density ../snapshot.hdf5 -o out.h5"
FOF = "fof ../snapshot.hdf5 -o out.h5"
LIGHTCONE = "lightcone ../snapshot.hdf5 --z-max 0.006 -o out.h5"
SHAM = "sham ../subhalos.h5 -o out.h5"
TRAIN = "train --snapshot ../snapshot.hdf5 ../galaxies.h5 -o out.h5"
CORRECT_TRAIN = "correct train ../low.h5 ../high.h5 -o out.h5"
CORRECT_APPLY = "correct apply ../correction.h5 ../low.h5 -o out.h5"
CORRECT_REPORT = "correct report ../low.h5 ../high.h5 --model ../correction.h5 -o out.h5"
LENS = "lens ../sources.csv --particles ../cone.h5 --resolution 100 --shell-width 12 -o out.h5"
RUN, INIT, DEMO = "run run.yaml", "init out.h5", "demo"

BOX_CONFIG = {
    "output": "out.h5",
    "simulations": {"particles": "../snapshot.hdf5", "halos": "../halos.list"},
}
FOF_CONFIG = BOX_CONFIG | {
    "simulations": {"particles": "../snapshot.hdf5", "halos": "groups.h5", "fof": {"linking": 0.2}}
}
SKY_CONFIG = {"output": "sky", "simulations": {"particles": "../cone.h5"}}
BUILD_CONFIG = {
    "output": "out.h5",
    "simulations": {
        "particles": "built.h5",
        "z_max": 0.008,
        "build": {"snapshots": "../snapshot.hdf5", "halos": "../halos.list", "buffer": 8},
    },
}
VIEW_CONFIG = BUILD_CONFIG | {"simulations": BUILD_CONFIG["simulations"] | {"particles": None}}
ROTATED_CONFIG = copy.deepcopy(VIEW_CONFIG)
ROTATED_CONFIG["simulations"]["build"]["rotations"] = "always"
SEDS_CONFIG = BOX_CONFIG | {"seds": {"m_cut": 7e12}}
OBSERVE_CONFIG = SKY_CONFIG | {"output": "out.h5", "observe": {"surveys": "sdss-dr8"}}
LENS_CONFIG = SKY_CONFIG | {"output": "out.h5", "lensing": {"resolution": 100, "shell_width": 12}}
LIMITED_CONFIG = OBSERVE_CONFIG | {
    "sky": {"apparent_limit": 13},
    "observe": {"surveys": "sdss-dr8", "limits": {"r": 13}},
}

RESOURCE_OPTIONS = ["--workers 1", "--memory 7GB", "--scratch ../scratch", "--restart", "--dry-run"]
SKY_OPTIONS = [
    *("--footprint ra=0:45,dec=0:90", "--z-min 0.005", "--z-max 0.01", "--apparent-limit 13"),
    "--max-fraction 0.01",
]
GALAXY_OPTIONS = [
    *("--model ../model.h5", "--mag-limit -20", "--min-halo-mass 2e13", "--seed 1"),
    *("--luminosity-function ../lf.txt", "--tile-size 30", *RESOURCE_OPTIONS),
    "--luminosity-parameters faint_slope=-1",
]
PIXEL_OPTIONS = ["--nside 2", "--pixel-format parquet", "--randoms 1"]
COMMON_OPTIONS = ["--output other.h5", "--quiet"]

EFFECTIVE_OPTIONS = {
    BOX: [*GALAXY_OPTIONS, *COMMON_OPTIONS],
    f"{BOX} --model ../model.h5": ["--method paper"],
    SKY_FILE: [*GALAXY_OPTIONS, *SKY_OPTIONS, "--halos ../other_cone.h5"],
    SKY: PIXEL_OPTIONS,
    f"{SKY_TABLE} --input-footprint ra=5:85,dec=5:90": ["--input-redshifts 0:0.009"],
    DENSITY: ["--halos ../halos.list", "--delta-mass 3e13", *RESOURCE_OPTIONS, *COMMON_OPTIONS],
    f"{DENSITY} --dry-run": ["--tile-size 23"],
    FOF: [
        "--min-members 9",
        "--linking 0.25",
        "--grid-densities",
        "--no-particle-features",
        *RESOURCE_OPTIONS,
        *COMMON_OPTIONS,
    ],
    f"{FOF} --dry-run": ["--tile-size 23"],
    LIGHTCONE: [
        *("--z-max 0.007", "--halos ../halos.list", "--buffer 5"),
        *("--footprint ra=0:45,dec=0:90", "--observer 1 2 3", *COMMON_OPTIONS),
    ],
    f"{LIGHTCONE} --buffer 1": ["--z-min 0.003", "--rotations always"],
    f"{LIGHTCONE} --buffer 1 --rotations always": ["--seed 1"],
    SHAM: [
        *("--proxy mass", "--alpha 0.1", "--scatter 0.1", "--mag-limit -20", "--seed 1"),
        *("--luminosity-function ../lf.txt", "--particles ../snapshot.hdf5", *COMMON_OPTIONS),
        *("--luminosity-parameters faint_slope=-1", "--no-orphans"),
    ],
    f"{SHAM} --no-orphans": ["--orphans"],
    TRAIN: [
        *("--snapshot ../sparse.hdf5 ../galaxies.h5", "--halos ../halos.list", "--mag-limit -20"),
        *("--delta-mass 3e13", "--thin-to-mass 1e12", *COMMON_OPTIONS),
    ],
    CORRECT_TRAIN: [
        *("--preset paper", "--features log_halo_mass,delta", "--min-members 200", "--seed 1"),
        *("--radius 0.1", "--tolerance 0.3", *COMMON_OPTIONS),
    ],
    LENS: [
        *("--method born", "--resolution 90", "--shell-width 20", "--alignment-amplitude 1"),
        *("--map-redshift 0.01", *COMMON_OPTIONS),
    ],
    CORRECT_APPLY: COMMON_OPTIONS,
    CORRECT_REPORT: [
        "--model ../correction.h5",
        "--particles ../snapshot.hdf5 ../snapshot.hdf5",
        *COMMON_OPTIONS,
    ],
    RUN: [*RESOURCE_OPTIONS, "--quiet"],
    DEMO: ["--output other", "--seed 1", "--quiet"],
    "info ../cone.h5": ["--check"],
}

WRITERS = (
    BOX,
    LENS,
    DENSITY,
    FOF,
    LIGHTCONE,
    SHAM,
    TRAIN,
    CORRECT_TRAIN,
    CORRECT_APPLY,
    CORRECT_REPORT,
    RUN,
    INIT,
    DEMO,
)

REJECTED_OPTIONS = [
    *((base, "--backend gpu", "gpu backend") for base in WRITERS if base not in (LIGHTCONE, INIT)),
    *((BOX, option, "is for lightcones") for option in SKY_OPTIONS + PIXEL_OPTIONS),
    *(
        (BOX, option, "is for lightcones")
        for option in ("--nside 8", "--max-fraction 0.5", "--pixel-format h5", "--z-min 0")
    ),
    (BOX, "--input-footprint full", "is for lightcones"),
    (BOX, "--input-redshifts 0:1", "is for lightcones"),
    (f"{BOX} --model buzzard-2016", "--method classes", "classes"),
    (BOX, "--extrapolate", "extrapolate"),
    (BOX, "--halos ../fewer.list", "--halos is given 2 times"),
    (BOX, "--columns x=a --columns y=b", "--columns is given 2 times"),
    *((SKY_FILE, option, "requires a directory") for option in [*PIXEL_OPTIONS, "--nside 8"]),
    (SKY_FILE, "--input-footprint full", "input-footprint"),
    (SKY_FILE, "--input-redshifts 0:0.009", "input-redshifts"),
    (f"{SHAM} --proxy mass", "--alpha 0.684", "alpha"),
    (LENS, "--particles ../cone.h5", "redshifts must increase"),
    (LENS, "--geometry flat", "auto, field or sphere"),
    (LENS, "--memory 1MB", "the memory limit"),
    (LENS, "--input-footprint full", "input-footprint"),
    (LENS, "--input-redshifts 0:0.009", "input-redshifts"),
    (TRAIN, "--particle-mass 1e12", "--thin-to-mass"),
    (CORRECT_TRAIN, "--library cuml", "cuML"),
    (CORRECT_TRAIN, "--neighbors 0", "neighbours"),
    (CORRECT_TRAIN, "--high-particle-mass 2e10", "particle.mass"),
    (CORRECT_REPORT, "--high-particle-mass 2e10", "particle.mass"),
    ("info ../model.h5", "--redshift 1", "--redshift does not apply"),
    ("info ../correction.h5", "--length-unit kpc/h", "--length-unit does not apply"),
    *((base, "--columns nothing=x", "nothing=x") for base in (*WRITERS[:-3], SKY_FILE)),
]

EFFECTIVE_KEYS = [
    (BOX_CONFIG, "output", "other.h5"),
    (BOX_CONFIG, "simulations.particles", "../sparse.hdf5"),
    (BOX_CONFIG, "simulations.halos", "../fewer.list"),
    (BOX_CONFIG, "galaxies.model", "../model.h5"),
    (BOX_CONFIG | {"galaxies": {"model": "../model.h5"}}, "galaxies.method", "paper"),
    (BOX_CONFIG, "galaxies.mag_limit", -20),
    (BOX_CONFIG, "galaxies.min_halo_mass", 2e13),
    (BOX_CONFIG, "galaxies.luminosity_function", "../lf.txt"),
    (BOX_CONFIG, "galaxies.luminosity_parameters", {"faint_slope": -1}),
    (BOX_CONFIG, "galaxies.seed", 1),
    (BOX_CONFIG, "galaxies.tile_size", 23),
    (BOX_CONFIG, "resources.workers", 1),
    (BOX_CONFIG, "resources.memory", "7GB"),
    (BOX_CONFIG, "resources.scratch", "../scratch"),
    (BOX_CONFIG, "seds", True),
    (FOF_CONFIG, "simulations.fof.linking", 0.25),
    (FOF_CONFIG, "simulations.fof.min_members", 9),
    (FOF_CONFIG, "simulations.fof.grid_densities", True),
    (FOF_CONFIG, "simulations.fof.particle_features", False),
    (BUILD_CONFIG, "simulations.z_max", 0.009),
    (BUILD_CONFIG, "simulations.build.snapshots", "../sparse.hdf5"),
    (BUILD_CONFIG, "simulations.build.halos", "../fewer.list"),
    (BUILD_CONFIG, "simulations.build.observer", [1, 2, 3]),
    (BUILD_CONFIG, "simulations.build.buffer", 9),
    (VIEW_CONFIG, "simulations.build.rotations", "always"),
    (ROTATED_CONFIG, "simulations.build.seed", 1),
    (VIEW_CONFIG, "simulations.particles", "built.h5"),
    (VIEW_CONFIG, "simulations.build.observer", [1, 2, 3]),
    (VIEW_CONFIG, "sky.z_min", 0.005),
    (BUILD_CONFIG, "sky.footprint", "ra=0:90,dec=0:90"),
    (BUILD_CONFIG, "sky.z_min", 0.005),
    (BUILD_CONFIG, "sky.apparent_limit", 13),
    (BUILD_CONFIG, "sky.max_fraction", 0.01),
    (SKY_CONFIG | {"sky": {"nside": 1}}, "sky.nside", 2),
    (SKY_CONFIG | {"sky": {"nside": 1}}, "sky.randoms", 1),
    (SKY_CONFIG | {"sky": {"nside": 1}}, "sky.pixel_format", "parquet"),
    (SEDS_CONFIG, "seds.m_cut", 3e13),
    (SEDS_CONFIG, "seds.r_corr", 0.1),
    (SEDS_CONFIG, "seds.red_evolution", "0:0.3,1:0.3"),
    (OBSERVE_CONFIG, "shapes", True),
    (OBSERVE_CONFIG | {"shapes": True}, "observe.fibre_diameter", 2),
    (OBSERVE_CONFIG, "observe.surveys", "des-dr2"),
    (OBSERVE_CONFIG, "observe.bands", "galex-nuv"),
    (OBSERVE_CONFIG, "observe.band_shift", 0.1),
    (OBSERVE_CONFIG, "observe.limits", {"r": 13}),
    (LIMITED_CONFIG, "observe.incomplete", True),
    (LENS_CONFIG, "lensing.method", "born"),
    (LENS_CONFIG, "lensing.alignment_amplitude", 1),
    (OBSERVE_CONFIG, "photo_z.training_size", 50),
]

REJECTED_KEYS = [
    (BOX_CONFIG, "resources.backend", "gpu", "gpu backend"),
    (BOX_CONFIG, "galaxies.extrapolate", True, "extrapolate"),
    (BOX_CONFIG, "simulations.z_max", 0.1, "z_max is for lightcones"),
    (BOX_CONFIG, "simulations.input_footprint", "full", "input_footprint is for lightcones"),
    (BOX_CONFIG, "simulations.input_redshifts", "0:1", "input_redshifts is for lightcones"),
    (BOX_CONFIG, "simulations.correction", "../correction.h5", "correction|trained"),
    *(
        (BOX_CONFIG, key, value, "is for lightcones")
        for _, key, value in EFFECTIVE_KEYS
        if key.startswith("sky.")
    ),
    (BOX_CONFIG, "sky.nside", 8, "nside is for lightcones"),
    (FOF_CONFIG, "sky.z_min", 0.1, "z_min is for lightcones"),
    (BUILD_CONFIG, "sky.nside", 8, "nside requires a directory"),
    (BUILD_CONFIG, "simulations.halos", "../cone.h5", "halos has no effect beside build"),
    (VIEW_CONFIG, "simulations.halos", "../cone.h5", "halos has no effect beside build"),
    (BUILD_CONFIG, "simulations.fof", True, "fof has no effect beside build"),
    (BUILD_CONFIG, "simulations.input_footprint", "full", "input_footprint has no effect"),
    (BUILD_CONFIG, "simulations.input_redshifts", "0:1", "input_redshifts has no effect"),
    (BUILD_CONFIG, "simulations.correction", "../correction.h5", "halo correction needs"),
    (OBSERVE_CONFIG, "simulations.fof", True, "fof requires a periodic box"),
    (LENS_CONFIG, "lensing.resolution", 0, "resolution"),
    (LENS_CONFIG, "lensing.shell_width", 1e-4, "shell width"),
    (LENS_CONFIG, "lensing.geometry", "flat", "auto, field or sphere"),
    (LENS_CONFIG, "lensing.map_redshifts", 1, "a map at z = 1"),
    (OBSERVE_CONFIG, "seds", False, "observe requires seds"),
    (OBSERVE_CONFIG, "observe.redshift", 0.5, "redshift"),
    (OBSERVE_CONFIG, "observe.fibre_diameter", 2, "fibre_diameter requires sizes"),
    (BOX_CONFIG, "shapes", True, "snapshot at z = 0"),
    (OBSERVE_CONFIG, "photo_z.bands", "w1", "w1 must name one noisy band"),
    (OBSERVE_CONFIG, "photo_z.bins", [0.5, 0.2], "must increase"),
    (OBSERVE_CONFIG, "observe.incomplete", True, "incomplete"),
    (OBSERVE_CONFIG, "observe.depth_maps", {"r": "../lf.txt"}, "lf.txt"),
    (SEDS_CONFIG, "seds.training_set", "../lf.txt", "lf.txt"),
    (SEDS_CONFIG, "seds.population", "../lf.txt", "lf.txt"),
    (OBSERVE_CONFIG, "observe.no_evolution", True, "no_evolution"),
    (BOX_CONFIG, "observe.limits", {"r": 20}, "survey"),
]

HINT_VALUES = {
    **{"columns": "x=px", "box_size": 7, "redshift": 3, "cosmology": "Om0=0.2,h=0.5"},
    **{"particle_mass": 1e9, "mass_definition": "200c", "length_unit": "kpc/h"},
    **{"mass_unit": "Msun", "velocity_unit": "m/s"},
}

NUMERIC_OPTIONS = {
    BOX: "mag-limit min-halo-mass seed tile-size workers memory",
    SKY_FILE: "z-min z-max apparent-limit max-fraction tile-size",
    SKY: "nside randoms",
    DENSITY: "delta-mass tile-size workers",
    FOF: "min-members linking tile-size workers",
    LIGHTCONE: "z-min z-max buffer seed",
    LENS: "resolution shell-width alignment-amplitude map-redshift",
    SHAM: "alpha scatter mag-limit seed",
    CORRECT_TRAIN: "min-members neighbors radius tolerance seed high-particle-mass",
}


@pytest.fixture(scope="module")
def get_outcome(simulation, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_inputs(simulation, directory)
    (directory / "sources.csv").write_text("ra,dec,z\n40,40,0.01\n42,41,0.005\n", "utf-8")
    lightcone = ag.open_lightcone(directory / "cone.h5")
    values = {
        "particle_mass": lightcone.particle_mass,
        "cosmology": f"Om0={lightcone.cosmology.Om0},h={lightcone.cosmology.h},Ob0=0.047",
    }

    @functools.cache
    def get_outcome(arguments, config_text=yaml.safe_dump(BOX_CONFIG), existing_file=None):  # noqa: B008
        files = {"run.yaml": config_text} | ({existing_file: "old"} if existing_file else {})
        return record_outcome(directory, arguments.format(**values), files)

    return get_outcome


def format_config(config, key=None, value=None):
    config = section = copy.deepcopy(config)
    if key is not None:
        *section_names, name = key.split(".")
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return yaml.safe_dump(config)


def get_command_name(arguments):
    return re.match(r"(correct )?\w+", arguments)[0]


def assert_rejected(outcome, message):
    assert re.fullmatch(f"error: .*({message}).*", outcome.error or "")
    assert not outcome.files


def test_every_option_has_a_case():
    cases = [(base, option) for base, options in EFFECTIVE_OPTIONS.items() for option in options]
    cases += [(base, option) for base, option, _ in REJECTED_OPTIONS]
    cases += [(base, "--overwrite") for base in WRITERS]
    tested = {(get_command_name(base), option.split()[0]) for base, option in cases}
    expected = {
        key
        for key, parameter in list_parameters().items()
        if key[0] not in OTHER_COMMANDS and parameter.name not in HINT_NAMES
    }
    assert expected - tested == set()


def test_every_key_has_a_case():
    keys = list_keys(create_schema())
    expected = {f"{section}.{name}".lstrip(".") for section, name in keys} - dict(keys).keys()
    tested = {case[1] for case in EFFECTIVE_KEYS + REJECTED_KEYS}
    assert expected - tested == {f"simulations.{name}" for name in HINT_VALUES}


@pytest.mark.parametrize(
    ("base", "option"),
    [(base, option) for base, options in EFFECTIVE_OPTIONS.items() for option in options],
)
def test_option_changes_the_outcome(get_outcome, base, option):
    reference, actual = get_outcome(base), get_outcome(f"{base} {option}")
    assert (reference.error, actual.error) == (None, None)
    assert actual != reference


def test_input_footprint_selects_the_region_of_a_table(get_outcome):
    wide, narrow = (
        get_outcome(f"{SKY_TABLE} --input-footprint ra=5:{n},dec=5:90") for n in (85, 45)
    )
    assert (wide.error, narrow.error) == (None, None)
    assert wide != narrow


@pytest.mark.parametrize("base", WRITERS)
def test_overwrite_changes_nothing_but_the_permission_to_replace(get_outcome, base):
    """This also shows that outcomes are reproducible, so a difference comes from an option."""
    existing_file = "demo/galaxies.h5" if base == DEMO else "out.h5"
    assert_rejected(get_outcome(base, existing_file=existing_file), "the output exists")
    assert get_outcome(f"{base} --overwrite", existing_file=existing_file) == get_outcome(base)


@pytest.mark.parametrize(("base", "option", "message"), REJECTED_OPTIONS)
def test_rejects_option(get_outcome, base, option, message):
    assert_rejected(get_outcome(f"{base} {option}"), message)


@pytest.mark.parametrize(
    ("config", "key", "value"), EFFECTIVE_KEYS, ids=[case[1] for case in EFFECTIVE_KEYS]
)
def test_key_changes_the_outcome(get_outcome, config, key, value):
    reference = get_outcome(RUN, format_config(config))
    actual = get_outcome(RUN, format_config(config, key, value))
    assert actual.error is None
    assert (reference.error is None) == (config is not LIMITED_CONFIG)
    assert actual != reference


@pytest.mark.parametrize(
    ("config", "key", "value", "message"), REJECTED_KEYS, ids=[case[1] for case in REJECTED_KEYS]
)
def test_rejects_key(get_outcome, config, key, value, message):
    assert_rejected(get_outcome(RUN, format_config(config, key, value)), message)


@pytest.mark.parametrize("name", HINT_NAMES)
def test_hint_key_reaches_the_reader(get_outcome, monkeypatch, name):
    def compare_hints(path, hints):
        raise ag.InputError(f"equal: {hints == ag.Hints(**{name: HINT_VALUES[name]})}")

    monkeypatch.setattr(populate, "open_particles", compare_hints)
    config_text = format_config(BOX_CONFIG, f"simulations.{name}", HINT_VALUES[name])
    assert_rejected(get_outcome(RUN, config_text), "equal: True")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{BOX} --tile-size 0.46", "smallest tile size here is 4.5 Mpc/h"),
        (f"{SKY} --tile-size 1", "smallest tile size here is"),
        (f"{LIGHTCONE} --buffer 1e300", "up to 200 Mpc/h"),
    ],
)
def test_rejects_unbounded_work(get_outcome, arguments, message):
    assert_rejected(get_outcome(arguments), message)


@pytest.mark.parametrize(
    ("base", "name"),
    [(base, name) for base, names in NUMERIC_OPTIONS.items() for name in names.split()],
)
def test_extreme_value_gives_a_result_or_a_one_line_error(get_outcome, base, name):
    for value in "nan", "inf", "-1e300", "-1", "1e-300", "1e300", 10**30:
        outcome = get_outcome(f"{base} --{name}={value}")
        if isinstance(outcome.error, str):
            assert_rejected(outcome, "")
        elif outcome.error != 2:  # which is typer's status for a value of the wrong type
            assert outcome.files
            assert value not in ("nan", "inf", "-1e300")
