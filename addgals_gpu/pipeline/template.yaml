# Run this with `addgals run FILE`; add --dry-run to see the tiles, memory and disk first.
# Paths are relative to this file. Commented keys show their defaults, or an example (e.g.).
# Units are comoving Mpc/h, Msun/h, M - 5 log h and degrees.

# A .h5, .fits or .parquet file. For a lightcone, a name without a suffix is a directory of pixels.
output: galaxies.h5

# One snapshot; or one or more lightcones, nearest first, which are joined in redshift.
simulations:
  - particles: snapdir_003
    halos: hosts_3.list.gz

    # To find a snapshot's halos first, name a new .h5 file as `halos`. `fof: true` takes the defaults.
    # fof:
    #   linking: 0.2
    #   min_members: 8
    #   grid_densities: false
    #   particle_features: true
    # correction: correction.h5    # e.g.; from `addgals correct train`

    # Examples of what to give if the files do not state it:
    # columns: x=px,halos.mass=M
    # box_size: 1000
    # redshift: 0.5
    # cosmology: Om0=0.286,h=0.7   # or a mapping, as {Om0: 0.31, h: 0.68, w0: -0.9}
    # particle_mass: 3.3e10
    # mass_definition: vir
    # length_unit: kpc/h
    # mass_unit: 1e10 Msun/h
    # velocity_unit: km/s

    # For a lightcone:
    # z_max: 0.3                   # e.g.; where the next takes over. By default, where it ends
    # input_footprint: ra=0:90,dec=0:90
    # input_redshifts: [0, 0.35]

    # For a lightcone from snapshots, give a z_max and drop `particles` and `halos`. A new .h5 file
    # as `particles` stores the lightcone's particles too, which is several times slower.
    # build:
    #   snapshots: [snapdir_002, snapdir_003]
    #   halos: [hosts_2.list.gz, hosts_3.list.gz]
    #   observer: [0, 0, 0]
    #   buffer: 20
    #   rotations: auto            # or always, or never: plain copies of the box
    #   seed: 0                    # e.g.; of the rotations. By default, that of the galaxies

galaxies:
  seed: 0
  # model: survey-2027             # or buzzard-2016, or a file from `addgals train`
  # method: auto                   # paper: by R_delta alone. classes: by the surroundings too
  # extrapolate: false             # use a trained model far beyond its epochs and depth
  # mag_limit: -19                 # absolute. There is no default if apparent_limit is given
  # min_halo_mass: 6e12            # hosts from this mass up get a central galaxy
  # luminosity_function: lf.txt    # e.g.; or a built-in name, or a fitted population
  # luminosity_parameters: {q: 2}  # e.g.; its evolution and faint slope
  # tile_size: 200                 # e.g.; like the seed, it picks the realisation

# For lightcones only.
sky:
  # footprint: ra=0:90,dec=0:60    # e.g.; or full, or a HEALPix mask. By default, the input's
  # z_min: 0                       # by default, where the first input starts
  # apparent_limit: 17.77          # e.g.; in r
  # max_fraction: 0.5              # of the particles that may hold a galaxy
  # nside: 8                       # of the pixels that are a file each
  # pixel_format: h5               # or fits, or parquet
  # randoms: 0                     # for each galaxy

# Per-galaxy stages. To enable one with its defaults, write for example `seds: true`.

# (stages)

# These never change the catalogue, so they may differ when a run is resumed.
resources:
  # backend: auto                  # or cpu, or gpu
  # workers: 4                     # e.g.; by default, enough for the cores or the GPUs
  # memory: 64GB                   # e.g.; by default, what is free
  # scratch: /scratch/me           # e.g.; by default, the directory of the output
