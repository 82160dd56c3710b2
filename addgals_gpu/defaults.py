"""Default values that the command line, the YAML schema and the Python functions share.

This module imports nothing, so that ``addgals --help`` loads neither NumPy nor Numba.
"""

SEED = 0
DELTA_MASS = 1.8e13  # Msun/h; the mass that R_delta encloses

# Populating
SURVEY_MODEL = "survey-2027"
BUILT_IN_MODEL_NAMES = SURVEY_MODEL, "buzzard-2016"
MODEL = SURVEY_MODEL
METHOD = "auto"
MAG_LIMIT = -19.0  # M_r - 5 log h
MIN_HALO_MASS = 6e12  # Msun/h

# Lightcones
MAX_FRACTION = 0.5
NSIDE = 8
PIXEL_FORMAT = "h5"
RANDOMS = 0.0
OBSERVER = (0.0, 0.0, 0.0)  # Mpc/h
ROTATIONS = "auto"
BUFFER = 20.0  # Mpc/h; exceeds R_delta in a void, and the 15 Mpc/h of the density smoothing

# Friends-of-friends groups
LINKING = 0.2
"""The linking length over the mean particle spacing. The mass definition "fof" implies it."""
MIN_GROUP_MEMBERS = 8

# Abundance matching. Alpha is that of Lehmann et al. (2017), as Wechsler et al. quote it.
SHAM_PROXY = "v_alpha"
SHAM_ALPHA = 0.684
SHAM_SCATTER = 0.425  # mag

# The halo correction
CORRECTION_FEATURES = "log_halo_mass", "log_sigma_v", "delta"
MATCH_MIN_MEMBERS = 100  # particles of a high-resolution halo
MATCH_NEIGHBORS = 10
MATCH_RADIUS = 5.0  # Mpc/h
MATCH_TOLERANCE = 0.95

# Statistics
JACKKNIFE_REGIONS = 64
PI_MAX = 60.0  # Mpc/h, as in Wechsler et al.
SMU_MU_BINS, MULTIPOLE_MU_BINS = 20, 60
MESH_SIZE, MESH_WINDOW = 256, "tsc"
RANDOM_RATIO = 5.0  # randoms per galaxy, drawn in a footprint for an angular statistic
BISPECTRUM_K1, BISPECTRUM_K2 = 0.2, 0.4  # h/Mpc
