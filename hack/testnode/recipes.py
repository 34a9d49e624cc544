"""The nodes."""

from dataclasses import dataclass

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
        Recipe("stable", "trixie", "1.34.3", cgroup_v2=True, has_nri=True, containerd_config=2),
        Recipe("next", "forky", "1.34.3", cgroup_v2=True, has_nri=True, containerd_config=3),
    )
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise NodeError(f"there is no node named {name!r}; choose from {', '.join(RECIPES)}")
    return RECIPES[name]
