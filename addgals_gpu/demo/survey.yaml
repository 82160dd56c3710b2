# A lensed survey from copies of the demo's box. To repeat it: addgals run survey.yaml --overwrite
# `addgals init` writes a file with every key.
output: survey.h5

simulations:
  - z_max: 0.12
    build:  # a lightcone of copies of the snapshot
      snapshots: snapshot.hdf5
      halos: halos.list

galaxies:
  seed: 0
  mag_limit: -16.5  # as faint as the training SEDs go
  tile_size: 1000  # one tile

sky:
  footprint: ra=20:32,dec=10:22

shapes: true

# By the particles that host the galaxies. This coarse box has about half the power of a real
# one, so the shear in survey.html lies below theory.
lensing:
  resolution: 3  # arcmin; `lensing: true` would choose a finer one

observe:
  surveys: des-dr2
  limits:
    r: 19
  incomplete: true  # mag_limit leaves out nearby dwarfs that would pass

photo_z:
  training_size: 2000  # `photo_z: true` would train on more galaxies
