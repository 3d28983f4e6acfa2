"""The methods, by name. A method's module is imported only when it is asked for."""

import pkgutil
import re
from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from offrl.runtime.errors import OffrlError, unknown_name

if TYPE_CHECKING:
    from offrl.algorithms.base import Algorithm

_BUILT_IN = {
    "bc": "cloning.bc:BC",
    "filtered-bc": "cloning.filtered_bc:FilteredBC",
    "weighted-bc": "cloning.weighted_bc:WeightedBC",
    "trust-ac": "improvement.trust_ac:TrustAC",
    "model-ac": "improvement.model_ac:ModelAC",
    "plant-search": "improvement.plant_search:PlantSearch",
    "dt": "sequence.dt:DT",
    "cql": "value.cql:CQL",
    "iql": "value.iql:IQL",
    "dc": "sequence.dc:DC",
    "dc-hybrid": "sequence.dc_hybrid:HybridDC",
    "dt-learned-attention": "sequence.dt_learned_attention:LearnedAttentionDT",
    "ds4": "sequence.ds4:DS4",
    "rvs": "sequence.rvs:RvS",
    "odt": "sequence.odt:ODT",
    "odc": "sequence.odc:ODC",
    "td3-bc": "value.td3_bc:TD3BC",
    "rebrac": "value.rebrac:ReBRAC",
    "awr": "value.awr:AWR",
    "awac": "value.awac:AWAC",
    "edac": "value.edac:EDAC",
    "cal-ql": "value.cal_ql:CalQL",
    "fql": "value.fql:FQL",
    "bcq": "value.bcq:BCQ",
    "bear": "value.bear:BEAR",
    "brac": "value.brac:BRAC",
    "cdt": "hindsight.cdt:CDT",
    "bdt": "hindsight.bdt:BDT",
    "dt-ae": "hindsight.dt_ae:AutoencodingDT",
    "dt-cpc": "hindsight.dt_cpc:ContrastiveDT",
    "dt-e2e": "hindsight.dt_e2e:EndToEndDT",
    "meta-bc": "hindsight.meta_bc:MetaBC",
    "focal": "hindsight.focal:FOCAL",
    "qcs": "sequence.qcs:QCS",
    "reinformer": "sequence.reinformer:Reinformer",
}
_REGISTRY: "dict[str, str | type[Algorithm]]" = {k: f"{__name__}.{x}" for k, x in _BUILT_IN.items()}
NEEDS = {"discrete": "discrete actions", "frames": "image observations"}
"""The traits of data that a method must be built for."""
_REGISTRY.update({each.name: each.value for each in entry_points(group="offrl.algorithms")})


def register_algorithm(name: str, algorithm: "type[Algorithm]") -> None:
    """Make a method of your own available under `name`. Its class may be defined again."""
    known = algorithm_type(name) if name in _REGISTRY else algorithm
    if known is not algorithm and (name in _BUILT_IN or known.__name__ != algorithm.__name__):
        raise OffrlError(f"The name {name!r} is taken by another algorithm.")
    _REGISTRY[name] = algorithm


def algorithm_name(algorithm: Any) -> str:
    """A known name, or that of a class. A new one is registered: AboveAverage as above-average."""
    from offrl.algorithms.base import Algorithm

    if isinstance(algorithm, str):
        algorithm_type(algorithm)
        return algorithm
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise OffrlError(
            f"An algorithm is a name, or a subclass of offrl.kit.Algorithm, not {algorithm!r:.80}. "
            "Its settings are given apart."
        )
    for name, entry in _REGISTRY.items():
        if entry in (algorithm, f"{algorithm.__module__}:{algorithm.__qualname__}"):
            return name
    name = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", algorithm.__name__)
    register_algorithm(name.lower(), algorithm)
    return name.lower()


def algorithm_names() -> list[str]:
    return list(_REGISTRY)


def algorithm_type(name: str) -> "type[Algorithm]":
    if name not in _REGISTRY:
        raise unknown_name("algorithm", name, _REGISTRY)
    entry = _REGISTRY[name]
    return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry


def configure(
    name: str,
    preset: str = "fast",
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    traits: Collection[str] = (),
) -> "Algorithm":
    """The method `name` with a preset's settings for data with `traits`, and `settings` on top."""
    method = algorithm_type(name)
    if lacking := [trait for trait in NEEDS if trait in traits and trait not in method.takes]:
        needed = NEEDS.keys() & traits
        able = [other for other in _REGISTRY if needed <= set(algorithm_type(other).takes)]
        raise OffrlError(
            f"{name} cannot take {' or '.join(NEEDS[trait] for trait in lacking)}, which this data "
            f"has. These can: {', '.join(able)}."
        )
    configured = method.configured(name, preset, settings, steps, traits)
    if getattr(configured, "aim", None) in ("return", "goal") and not configured.conditioning:
        raise OffrlError(f"{name} defines `aim`, which has no effect. Call it `conditioning`.")
    return configured
