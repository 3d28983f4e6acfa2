"""The methods, by name. A method's module is imported only when it is asked for."""

import pkgutil
from collections.abc import Collection, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from offrl.errors import OffrlError, unknown_name

if TYPE_CHECKING:
    from offrl.algorithms.base import Algorithm

_REGISTRY: "dict[str, str | type[Algorithm]]" = {
    "bc": "offrl.algorithms.bc:BC",
    "filtered-bc": "offrl.algorithms.bc:FilteredBC",
    "dt": "offrl.algorithms.dt:DT",
    "cql": "offrl.algorithms.cql:CQL",
    "iql": "offrl.algorithms.iql:IQL",
    "dc": "offrl.algorithms.dc:DC",
    "dc-hybrid": "offrl.algorithms.dc:HybridDC",
    "dt-learned-attention": "offrl.algorithms.dt:LearnedAttentionDT",
    "ds4": "offrl.algorithms.ds4:DS4",
    "rvs": "offrl.algorithms.rvs:RvS",
    "odt": "offrl.algorithms.odt:ODT",
    "odc": "offrl.algorithms.odt:ODC",
    "td3-bc": "offrl.algorithms.td3:TD3BC",
    "rebrac": "offrl.algorithms.td3:ReBRAC",
    "awr": "offrl.algorithms.awr:AWR",
    "bcq": "offrl.algorithms.bcq:BCQ",
    "bear": "offrl.algorithms.bear:BEAR",
    "brac": "offrl.algorithms.brac:BRAC",
    "cdt": "offrl.algorithms.gdt:CDT",
    "bdt": "offrl.algorithms.gdt:BDT",
    "dt-ae": "offrl.algorithms.learned_features:AutoencodingDT",
    "dt-cpc": "offrl.algorithms.learned_features:ContrastiveDT",
    "dt-e2e": "offrl.algorithms.learned_features:EndToEndDT",
    "meta-bc": "offrl.algorithms.meta_bc:MetaBC",
    "focal": "offrl.algorithms.focal:FOCAL",
    "qcs": "offrl.algorithms.qcs:QCS",
    "reinformer": "offrl.algorithms.reinformer:Reinformer",
}
NEEDS = {"discrete": "discrete actions", "frames": "image observations"}
"""The traits of data that a method must be built for."""
_REGISTRY.update({each.name: each.value for each in entry_points(group="offrl.algorithms")})


def register_algorithm(name: str, algorithm: "type[Algorithm]") -> None:
    """Make a method from outside the package available under `name`."""
    if name in _REGISTRY and algorithm_type(name).__qualname__ != algorithm.__qualname__:
        raise OffrlError(f"The name {name!r} is taken by another algorithm.")
    _REGISTRY[name] = algorithm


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
        able = [other for other in _REGISTRY if needed <= algorithm_type(other).takes]
        raise OffrlError(
            f"{name} cannot take {' or '.join(NEEDS[trait] for trait in lacking)}, which this data "
            f"has. These can: {', '.join(able)}."
        )
    return method.configured(name, preset, settings, steps, traits)
