"""The nodes."""

from dataclasses import dataclass, replace

from .host import NodeError


@dataclass(frozen=True)
class Recipe:
    name: str
    suite: str
    kubelet: str
    cgroup_v2: bool
    has_nri: bool
    containerd_config: int
    kubelet_flags: tuple[str, ...] = ()
    boot_arguments: str = ""
    has_disk: bool = False  # a second disk, on NUMA node 1
    cpus: int = 8  # 8 are two sockets with SMT, each a NUMA node. Any other number is that many plain cores.


_STABLE = Recipe("stable", "trixie", "1.34.3", cgroup_v2=True, has_nri=True, containerd_config=2)
_NEXT = Recipe("next", "forky", "1.34.3", cgroup_v2=True, has_nri=True, containerd_config=3)
# One tickless core keeps load balancing and the other loses it, so one boot has both kinds of quiet CPU.
_TUNED = "nohz_full=4-7 isolcpus=domain,managed_irq,6-7 hugepagesz=2M hugepages=1:32"

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(
            "legacy",
            "bookworm",
            "1.25.3",
            cgroup_v2=False,
            has_nri=False,
            containerd_config=2,
            kubelet_flags=("--container-runtime=remote",),
        ),
        Recipe(
            "older",
            "bookworm",
            "1.25.3",
            cgroup_v2=True,
            has_nri=False,
            containerd_config=2,
            kubelet_flags=("--container-runtime=remote",),
        ),
        replace(_STABLE, has_disk=True),
        replace(_STABLE, name="tuned", boot_arguments=_TUNED),
        replace(_STABLE, name="small", cpus=2),
        _NEXT,
        replace(_NEXT, name="next_tuned", boot_arguments=_TUNED),
    )
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise NodeError(f"there is no node named {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]
