from . import stats as stats
from .catalog import Catalog as Catalog
from .console import show_progress as show_progress
from .cosmology import Cosmology as Cosmology
from .density.matching import match_density as match_density
from .density.neighbors import kth_neighbor_distance as kth_neighbor_distance
from .density.r_delta import measure_density as measure_density
from .errors import InputError as InputError
from .galaxies.luminosity import TabulatedLuminosityFunction as TabulatedLuminosityFunction
from .galaxies.model import Model as Model
from .galaxies.model import get_model as get_model
from .galaxies.populate import populate as populate
from .io.catalogs import read_catalog as read_catalog
from .io.catalogs import write_catalog as write_catalog
from .io.galaxy_tables import read_galaxies as read_galaxies
from .io.luminosity_table import read_luminosity_function as read_luminosity_function
from .io.models import write_model as write_model
from .io.readers import read_halos as read_halos
from .io.readers import read_particles as read_particles
from .report.page import make_report as make_report
from .simulation import Halos as Halos
from .simulation import Particles as Particles
from .training.abundance_matching import sham as sham
from .training.train import train as train

__version__: str
