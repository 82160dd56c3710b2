"""The manual's shell commands parse, and its walk-through runs."""

import itertools
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

import addgals_gpu as ag
from addgals_gpu.cli.commands import app
from addgals_gpu.demo.files import write_halo_list, write_snapshot
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULE = ["-m", "addgals_gpu"]


def find_code_blocks(page, *languages):
    matches = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [text for language, text in matches if language in languages]


def find_commands(script):
    """The arguments of each call of addgals, also after a launcher such as mpirun."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars="&;|>")
        lexer.whitespace_split = True
        for _, words in itertools.groupby(lexer, lambda word: set(word) <= set("&;|>")):
            argv = list(words)
            for index, word in enumerate(argv):
                if Path(word).name == "addgals" or argv[index - 1 : index + 1] == MODULE:
                    yield argv[index + 1 :]


def parse_command(argv):
    command = get_command(app)
    while hasattr(command, "commands") and argv[0] in command.commands:
        command, argv = command.commands[argv[0]], argv[1:]
    assert not hasattr(command, "commands"), f"no command {argv[0]}"
    return command.make_context("addgals", list(argv)).params


CALLS = [
    pytest.param(argv, id=f"{page.name}: {' '.join(argv)}")
    for page in PAGES
    for script in find_code_blocks(page, "sh", "")
    for argv in find_commands(script)
]


@pytest.mark.parametrize("argv", CALLS)
def test_documented_command_parses(argv):
    parse_command(argv)  # raises a usage error otherwise


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pip install . && .venv/bin/addgals demo --sed 1", "--sed"),
        ("mpirun -n 4 python -m addgals_gpu populate \\\n snap  # -o out.h5", "output"),
        ("addgals correct aply model.h5", "aply"),
        ("addgals fof snap --min-members few -o out.h5", "integer"),
    ],
)
def test_parser_rejects_an_invalid_command(line, message):
    (argv,) = find_commands(line)
    with pytest.raises(Exception, match=message):
        parse_command(argv)


def write_hlist(path, particles, hosts):
    """The hosts, and a subhalo for every other galaxy of a mock, the heavier the brighter."""
    mock = ag.populate(particles, hosts, mag_limit=-18.5, min_halo_mass=1e12)
    peak = 1e12 * 10 ** (-0.6 * (mock["mag_r"] + 20))
    mass = np.where(mock["central"], mock["halo_mass"], np.minimum(peak, 5e11))
    scale, rows = 1 / (1 + particles.redshift), np.arange(len(mock))
    parent = np.where(~mock["central"] & (mock["halo_id"] >= 0), len(mock), -1)
    columns = {"scale": scale, "id": rows, "upid": parent, "mvir": mass}
    columns |= {"rvir": 0.021 * np.cbrt(mass), "Mpeak": peak, "Mpeak_Scale": scale}
    columns["Vmax@Mpeak"] = 0.02 * np.cbrt(peak)
    columns |= dict(zip("x y z".split(), mock["position"].T, strict=True))
    columns |= dict(zip("vx vy vz".split(), mock["velocity"].T, strict=True))
    header = " ".join(f"{name}({index})" for index, name in enumerate(columns))
    header += "\nOmega_M = 0.286; Omega_L = 0.714; h0 = 0.7\nFull box size = 45 Mpc/h"
    table = np.column_stack(np.broadcast_arrays(*columns.values()))
    np.savetxt(path, table, "%.8g", header=header, comments="#")


def test_the_walk_through(simulation, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fine").mkdir()
    Path("coarse").symlink_to("fine")
    for index, scale in (3, 1), (2, 0.8074):
        particles, hosts = (replace(objects, redshift=1 / scale - 1) for objects in simulation)
        Path(f"fine/snapdir_00{index}").mkdir()
        write_snapshot(particles, Path(f"fine/snapdir_00{index}/snapshot_00{index}.hdf5"))
        write_halo_list(hosts, Path(f"fine/hosts_{index}.list"))
        write_hlist(f"fine/hlist_{scale:.5f}.list", particles, hosts)
    page = ROOT / "docs/walk-through.md"
    config = find_code_blocks(page, "yaml")[0] + "resources: {workers: 1}\n"
    config = config.replace("lensing: true", "lensing: {resolution: 5, shell_width: 100}")
    Path("des.yaml").write_text(config.replace("photo_z: true", "photo_z: {training_size: 300}"))
    small = "ra=20:21,dec=-45:-44 --buffer 5"
    for argv in find_commands(
        "".join(find_code_blocks(page, "sh")).replace("ra=20:25,dec=-45:-40", small)
    ):
        assert not app(argv, standalone_mode=False)
    # In a process of its own, since the reader changes astropy's cosmologies.
    printed = subprocess.check_output([sys.executable, "-c", find_code_blocks(page, "py")[0]])

    survey = ag.read_catalog("des")
    assert survey.attrs["settings"]["method"] == "classes"
    assert {"gamma1", "e1", "redshift_phot"} <= set(survey)
    assert 20.9 < survey["mag_des_dr2_i"].max() <= 21
    assert int(printed) == np.sum(survey["mag_des_dr2_i"] < 20) > 100
