"""Halos at two resolutions, with a known relation between them."""

from dataclasses import replace

import numpy as np

import addgals_gpu as ag

COARSE, FINE = 8e10, 1e10


def create_known_pair(seed, count=6000):
    """Partners share an ID. The true mass follows `disp_v`; spurious halos have a low `delta`."""
    rng, box_size = np.random.default_rng(seed), 8 * np.cbrt(count)
    mass = COARSE * np.floor(8 * (1 + rng.pareto(0.9, count))).clip(max=1e5)
    hidden, real = rng.normal(size=count), rng.random(count) > 1.5 * COARSE / mass
    common = {
        "id": np.arange(count),
        "velocity": rng.normal(0, 300, (count, 3)),
        "mass_definition": "fof",
        "box_size": box_size,
        "redshift": 0,
        "cosmology": ag.Cosmology(0.286, 0.7),
    }
    properties = {
        "disp_v": 100 * np.cbrt(mass / 1e12) * 10 ** (0.1 * hidden),
        "delta": rng.normal(np.where(real, 300, 150), 25).clip(1),
    }
    position = rng.uniform(0, box_size, (count, 3))
    low = ag.Halos(
        **common, position=position, mass=mass, particle_mass=COARSE, properties=properties
    )
    members = np.rint(0.8 * mass / FINE * 10 ** rng.normal(0.1 * hidden, 0.05))
    moved = position + rng.normal(0, 0.05, (count, 3))
    high = ag.Halos(**common, position=moved, mass=FINE * members, particle_mass=FINE)
    return low, high[real & (members >= 100)]


def add_property(halos, name, factor):
    return replace(halos, properties=halos.properties | {name: halos.properties[name] * factor})


def draw_member_particles(halos):
    """Return a snapshot with a clump of particles at each of `halos`, on a uniform background."""
    members = np.rint(halos.mass / halos.particle_mass).astype(int).clip(max=200)
    position = np.repeat(halos.position, members, axis=0)
    rng = np.random.default_rng(0)
    background = rng.uniform(0, halos.box_size, (20_000, 3))
    position = np.concatenate([rng.normal(position, 0.2), background])
    header = {name: getattr(halos, name) for name in ("box_size", "redshift", "cosmology")}
    header["velocity"] = np.zeros_like(position)
    return ag.Particles(position=position, particle_mass=halos.particle_mass, **header)
