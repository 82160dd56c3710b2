"""The background cosmology: its parameters, and their comparison. astropy computes the expansion.

Importing `astropy.cosmology` is slow, so it is imported only for H(z), radiation and neutrinos.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from addgals_gpu.arrays import validate_number
from addgals_gpu.errors import InputError

CRITICAL_DENSITY = 2.77536627e11
"""The critical density at z = 0, in (Msun/h) / (Mpc/h)³."""

EPOCH_TOLERANCE = 2e-3
"""The fraction by which 1 + z may differ between files of one snapshot."""

MATTER_TOLERANCE = 0.02
"""The fraction by which Omega_m and h may differ between files of one simulation."""

OPTION_TOLERANCE = 5e-3
"""The fraction by which an option may differ from a header: the rounding of three digits."""

CMB_TEMPERATURE = 2.7255
"""The temperature at z = 0, in K (Fixsen 2009)."""

DEFAULT_NEFF = 3.04
"""astropy's default."""

_NEUTRINO_EV_PER_DENSITY = 93.14  # sum(m_nu) / (Omega_nu h²), from Mangano et al. 2005
_FLATNESS_TOLERANCE = 1e-3  # headers round Omega_m and Omega_Lambda separately
_RADIATION_TOLERANCE = 2e-4  # above Omega_r, which a header's sum of densities may omit
_OPTIONAL_PARAMETERS = "Ok0", "w0", "wa", "Tcmb0", "Neff", "m_nu"
_RANGES = {
    "Om0": (0, 10),
    "h": (0.01, 10),
    "Ode0": (-10, 10),
    "Ob0": (0, 10),
    "w0": (-10, 10),
    "wa": (-20, 20),
    "Tcmb0": (0, 10),
    "Neff": (0, 20),
}
_MAX_NEUTRINO_MASS = 100.0  # in eV


@dataclass(frozen=True)
class Cosmology:
    """A w0-wa cosmology, with astropy's parameter names and meanings. Flat if `Ode0` is None.

    `Om0`, `Ode0` and `Ob0` are today's density parameters of matter without neutrinos, dark energy
    and baryons. `h` is H0 / (100 km/s/Mpc). Dark energy has w(a) = `w0` + `wa` (1 - a). `m_nu` is
    the mass in eV of each of the floor(`Neff`) neutrino species, or one mass for all. `Tcmb0` is in
    K; 0 omits radiation, but becomes 2.7255 with massive neutrinos.
    """

    Om0: float
    h: float
    Ode0: float | None = None
    Ob0: float | None = None
    w0: float = -1.0
    wa: float = 0.0
    Tcmb0: float = 0.0
    Neff: float = DEFAULT_NEFF
    m_nu: Any = None

    # The names in `_OPTIONAL_PARAMETERS` that a header or an option did not specify. It is a slot,
    # so that it is not among the parameters that `asdict` and `vars` return, and is not stored.
    __slots__ = ("__dict__", "unspecified")
    unspecified: ClassVar[tuple[str, ...]]

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        """Unpickle without `setattr`, which a frozen class rejects."""
        for name, value in (state[0] | state[1]).items():
            object.__setattr__(self, name, value)

    def __post_init__(self) -> None:
        object.__setattr__(self, "unspecified", ())
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is None and name in ("Ode0", "Ob0"):
                continue
            unit = "K" if name == "Tcmb0" else ""
            value = validate_number(value, name, positive=name in ("Om0", "h"), unit=unit)
            if not low <= value <= high:
                raise InputError(f"{name} = {value:g} is not physical: expected {low} to {high}")
            object.__setattr__(self, name, value)
        if self.Ob0 and self.Ob0 > self.Om0:
            raise InputError(f"Ob0 = {self.Ob0:g} exceeds Om0 = {self.Om0:g}, which includes it")
        object.__setattr__(self, "m_nu", _validate_neutrino_masses(self.m_nu, self.Neff))
        if self.m_nu and not self.Tcmb0:
            object.__setattr__(self, "Tcmb0", CMB_TEMPERATURE)
        if self.Ode0 is None:
            object.__setattr__(self, "Ode0", 1 - self.Om0 - self._get_thermal_density())

    @classmethod
    def like(cls, other: Any) -> "Cosmology":
        """Convert `other`, an astropy or colossus cosmology or any object with these attributes."""
        if isinstance(other, cls):
            return other
        if missing := [name for name in ("Om0", "h") if not hasattr(other, name)]:
            raise InputError(
                f"cosmology must be a Cosmology or an astropy cosmology, but "
                f"{type(other).__name__} has no {missing[0]}"
            )
        values = {name: getattr(other, name, None) for name in (*_RANGES, "m_nu")}
        values["Ob0"] = values["Ob0"] or None
        if callable(getattr(other, "w", None)):  # this also converts the pivot of wpwaCDM
            values["w0"] = round(float(other.w(0.0)), 12)
            values["wa"] = round(2 * float(other.w(1.0) - other.w(0.0)), 12)
        # Either turns off radiation and neutrinos: astropy's Tcmb0, and colossus's relspecies.
        if not getattr(other, "relspecies", True) or getattr(values["Tcmb0"], "value", 1) == 0:
            values |= dict.fromkeys(("Tcmb0", "Neff", "m_nu"))
        result = cls(**{name: value for name, value in values.items() if value is not None})
        if expansion := getattr(other, "efunc", None) or getattr(other, "Ez", None):
            redshifts = np.array([0.25, 0.5, 1, 2, 5])
            if not np.allclose(100 * expansion(redshifts), result.hubble_rate(redshifts), 1e-5):
                raise InputError(
                    f"the dark energy of this {type(other).__name__} is not supported: its "
                    "equation of state must be w(a) = w0 + wa (1 - a)"
                )
        return result

    @classmethod
    def from_parameters(
        cls,
        Om0: float,
        h: float,
        *,
        includes_neutrinos: bool = False,
        Ok0: float | None = None,
        Onu0: float | None = None,
        **parameters: Any,
    ) -> "Cosmology":
        """Build a cosmology from a header or an option, recording which parameters it specifies.

        `parameters` are the other fields; None means unspecified. `includes_neutrinos` says that
        `Om0` includes the massive neutrinos, unless the sum of the densities shows otherwise.
        `Onu0` is their density, which gives one species a mass if `m_nu` is None. The curvature
        `Ok0` takes precedence over `Ode0`, with which it must agree.
        """
        values = {name: value for name, value in parameters.items() if value is not None}
        result = cls(Om0, h, **values)
        Onu0 = None if Onu0 is None else validate_number(Onu0, "Onu0")
        Ok0 = None if Ok0 is None else validate_number(Ok0, "Ok0")
        if Onu0 is not None and "m_nu" not in values:
            mass = max(Onu0, 0) * result.h**2 * _NEUTRINO_EV_PER_DENSITY
            values["m_nu"] = [0.0] * (math.floor(result.Neff) - 1) + [mass]
            result = cls(Om0, h, **values)
        specified_Ode0 = result.Ode0 if "Ode0" in values else None
        if result.Tcmb0 and (includes_neutrinos or Onu0):
            neutrino_density = (Onu0 or result.massive_neutrino_density) if result.m_nu else 0
            if specified_Ode0 is not None:
                deficit = 1 - result.Om0 - specified_Ode0 - (Ok0 or 0)
                if abs(deficit - neutrino_density) < min(_RADIATION_TOLERANCE, deficit / 2):
                    includes_neutrinos = False
                if Ok0 is None:
                    deficit -= 0 if includes_neutrinos else neutrino_density
                    Ok0 = deficit if abs(deficit) > _RADIATION_TOLERANCE else 0.0
            if includes_neutrinos:
                result = replace(result, Om0=result.Om0 - neutrino_density, Ode0=None)
        if Ok0 is not None:
            Ode0 = 1 - result.Om0 - result._get_thermal_density() - Ok0
            if specified_Ode0 is not None and abs(Ode0 - specified_Ode0) > OPTION_TOLERANCE:
                raise InputError(
                    f"Ok0 = {Ok0:g} contradicts Ode0 = {specified_Ode0:g} and "
                    f"Omega_m = {result.total_matter:g}: the densities must sum to 1"
                )
            result = replace(result, Ode0=Ode0)
        specified = {*values, *["Ok0"] * (Ok0 is not None or "Ode0" in values)}
        unspecified = tuple(name for name in _OPTIONAL_PARAMETERS if name not in specified)
        object.__setattr__(result, "unspecified", unspecified)
        return result

    def fill_unspecified(self, other: "Cosmology") -> "Cosmology":
        """Return this cosmology with the values of `other` for its unspecified parameters.

        Neutrinos from `other` become part of this cosmology's matter, so the expansion is retained.
        """
        values = {
            name: getattr(other if name in self.unspecified else self, name)
            for name in _OPTIONAL_PARAMETERS
            if name not in self.unspecified or name not in other.unspecified
        }
        if "m_nu" in values:
            values["m_nu"] = values["m_nu"] or 0.0
        if "Ok0" in values:
            values["Ok0"] = round(values["Ok0"], 12)
            if "Ok0" not in self.unspecified and not self.Tcmb0:
                values |= {"Ok0": None, "Ode0": self.Ode0}
        return self.from_parameters(
            self.Om0, self.h, Ob0=self.Ob0, includes_neutrinos=not self.m_nu, **values
        )

    def apply_option(self, option: "Cosmology") -> "Cosmology":
        """Return a file's cosmology completed by the user's `option`, which must agree with it."""
        result = self.fill_unspecified(option)
        comparisons = [("h", result.h, option.h, 0.0)]
        # A complete cosmology without radiation only neglects it, and contradicts no header.
        ignored = option.unspecified or (() if option.Tcmb0 else ("Tcmb0", "m_nu"))
        if "m_nu" not in ignored:
            comparisons.append(("sum(m_nu)", sum(result.m_nu or ()), sum(option.m_nu or ()), 5e-3))
        if "Tcmb0" not in ignored:
            comparisons.append(("Tcmb0", result.Tcmb0, option.Tcmb0, 0.0))
        if "Neff" not in ignored and option.Tcmb0:
            comparisons.append(("Neff", result.Neff, option.Neff, 0.0))
        if result.Ob0 and option.Ob0:
            comparisons.append(("Ob0", result.Ob0, option.Ob0, 5e-4))
        differences = [result.find_difference(option, OPTION_TOLERANCE)] + [
            (name, value, option_value)
            for name, value, option_value, tolerance in comparisons
            if not math.isclose(value, option_value, rel_tol=OPTION_TOLERANCE, abs_tol=tolerance)
        ]
        for name, value, option_value in filter(None, differences):
            fix = "leave out --cosmology (cosmology=), unless the file is of another simulation"
            if (name, value) in (("w0", -1), ("wa", 0)):
                # This program's outputs store the defaults if their inputs state no dark energy.
                fix = f"if addgals wrote it, write it again with this cosmology; or {fix}"
            elif name == "Omega_m" and option.m_nu:
                fix = (
                    "Omega_m includes the massive neutrinos and Om0 excludes them, so pass "
                    f"Om0={value - option.massive_neutrino_density:.4g} with this m_nu; or {fix}"
                )
            raise InputError(f"the file has {name} = {value:.6g}, not {option_value:.6g}; {fix}")
        if option.Ob0 and not result.Ob0:
            unspecified, result = result.unspecified, replace(result, Ob0=option.Ob0)
            object.__setattr__(result, "unspecified", unspecified)
        return result

    def _get_thermal_density(self) -> float:
        """Return today's density parameter of photons and all neutrinos."""
        return _compute_thermal_density(self.h, self.Tcmb0, self.Neff, self.m_nu)

    @property
    def massive_neutrino_density(self) -> float:
        """Today's density parameter of the neutrinos' rest mass."""
        if not self.m_nu:
            return 0.0
        massless_density = _compute_thermal_density(self.h, self.Tcmb0, self.Neff, None)
        return self._get_thermal_density() - massless_density

    @property
    def total_matter(self) -> float:
        """`Om0` plus the massive neutrinos: the Omega_m of most simulation codes."""
        return self.Om0 + self.massive_neutrino_density

    @property
    def Ok0(self) -> float:
        """Today's density parameter of curvature."""
        assert self.Ode0 is not None
        return 1 - self.Om0 - self._get_thermal_density() - self.Ode0

    @property
    def is_flat(self) -> bool:
        """Whether |Ok0| is at most 0.001, which allows for the rounding in headers."""
        return abs(self.Ok0) <= _FLATNESS_TOLERANCE

    @property
    def mean_density(self) -> float:
        """The comoving density of cold matter and baryons, in (Msun/h) / (Mpc/h)³."""
        return self.Om0 * CRITICAL_DENSITY

    def hubble_rate(self, redshift: Any) -> Any:
        """Return H(z) in km/s per Mpc/h at `redshift`, a number or an array."""
        with np.errstate(invalid="ignore"):
            if (self.w0, self.wa, self.Tcmb0) == (-1, 0, 0):
                # Importing astropy's cosmologies takes a second in every process.
                growth = 1 + np.asarray(redshift, np.float64)
                rate = 100 * np.sqrt((self.Om0 * growth + self.Ok0) * growth**2 + self.Ode0)
            else:
                rate = 100 * self.to_astropy().efunc(redshift)
        if not np.all(rate > 0):
            raise InputError(f"the cosmology {self} has no big bang: H(z)² becomes negative")
        return rate if np.ndim(rate) else float(rate)

    def to_astropy(self) -> Any:
        """Return this cosmology as astropy's `LambdaCDM` or `w0waCDM`, or their flat subclasses."""
        return _build_astropy_cosmology(self)

    def find_difference(
        self, other: "Cosmology", tolerance: float = MATTER_TOLERANCE, *, compare_h: bool = True
    ) -> tuple[str, float, float] | None:
        """Return (name, this value, other value) of a parameter that differs, or None.

        Parameters that `other` does not specify are skipped, as is h = 1, which denotes units of h.
        `tolerance` is relative for Omega_m and h, and half of it is absolute for Ok0, w0 and wa.
        """
        # A file that omits the neutrinos may count them in its Omega_m or not.
        if not any(
            math.isclose(getattr(self, name), getattr(other, name), rel_tol=tolerance)
            for name in ("total_matter", *["Om0"] * (bool(self.m_nu) != bool(other.m_nu)))
        ):
            return "Omega_m", self.total_matter, other.total_matter
        compare_h &= 1 not in (self.h, other.h)
        if compare_h and not math.isclose(self.h, other.h, rel_tol=tolerance):
            return "h", self.h, other.h
        for name in "Ok0", "w0", "wa":
            value, other_value = getattr(self, name), getattr(other, name)
            if name not in other.unspecified and abs(value - other_value) > tolerance / 2:
                return name, round(value, 9) + 0.0, round(other_value, 9) + 0.0
        return None

    def __str__(self) -> str:
        """Format the parameters that differ from their defaults, as `--cosmology` accepts them."""
        return ", ".join(
            f"{name} = {'/'.join(f'{number:g}' for number in np.ravel(value))}"
            for name, value in asdict(self).items()
            if value != getattr(Cosmology, name, None)
        )


class _HasRedshift(Protocol):
    @property
    def redshift(self) -> float: ...


def group_by_epoch[T: _HasRedshift](items: Iterable[T], tolerance: float) -> list[list[T]]:
    """Return `items` by increasing redshift, in groups whose 1 + z agree to `tolerance`."""
    groups: list[list[T]] = []
    for item in sorted(items, key=lambda item: item.redshift):
        if not groups or (1 + item.redshift) / (1 + groups[-1][0].redshift) > 1 + tolerance:
            groups.append([])
        groups[-1].append(item)
    return groups


def _validate_neutrino_masses(m_nu: Any, Neff: float) -> tuple[float, ...] | None:
    """Return the mass in eV of each species, or None if all are massless."""
    if m_nu is None:
        return None
    values = np.ravel(m_nu) if hasattr(m_nu, "shape") else np.asarray(m_nu, object).ravel()
    masses = tuple(validate_number(value, "each mass in m_nu", unit="eV") for value in values)
    if not all(0 <= mass <= _MAX_NEUTRINO_MASS for mass in masses):
        raise InputError(f"m_nu must be between 0 and {_MAX_NEUTRINO_MASS:g} eV, not {m_nu}")
    if not any(masses):
        return None
    species_count = math.floor(Neff)
    if not species_count or len(masses) not in (1, species_count):
        raise InputError(
            f"m_nu has {len(masses)} masses, but Neff = {Neff:g} has {species_count} species"
        )
    return masses * (species_count // len(masses))


@functools.lru_cache(maxsize=32)
def _compute_thermal_density(h: float, Tcmb0: float, Neff: float, m_nu: Any) -> float:
    if not Tcmb0:
        return 0.0
    from astropy.cosmology import LambdaCDM

    model = LambdaCDM(100 * h, 0, 0, Tcmb0, Neff, m_nu or 0.0)
    return float(model.Ogamma0 + model.Onu0)


@functools.lru_cache(maxsize=32)
def _build_astropy_cosmology(cosmology: Cosmology) -> Any:
    from astropy import cosmology as models

    values = {name: value for name, value in asdict(cosmology).items() if value is not None}
    values["H0"] = 100 * values.pop("h")
    class_name = "w0waCDM"
    if (cosmology.w0, cosmology.wa) == (-1, 0):
        class_name = "LambdaCDM"
        del values["w0"], values["wa"]
    if abs(cosmology.Ok0) < 1e-12:
        class_name = f"Flat{class_name}"
        del values["Ode0"]
    return getattr(models, class_name)(**values)
