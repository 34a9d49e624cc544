"""The two ways in which a pod asks not to start without the daemon: an init container, and containerd's annotation."""

import re
from collections.abc import Mapping

from runtimehook.model.workload.bounds import MOST_CONTAINERS

# The daemon knows the init container that runs `runtimehook wait` by this name.
WAIT_CONTAINER = "runtimehook-wait"
# The daemon makes an empty cgroup of this name below that container's own. A container can read its cgroup with no
# volume and no privilege, and the cgroup is new at each start, so no mark is left from an earlier boot.
SERVING_MARK = "runtimehook-serving"
# Where the runtime has given that cgroup to another user, only systemd can make the mark. Without systemd the daemon
# writes this value to this file instead. The file stays root's, and no cgroup tree is ever that deep.
SERVING_FILE, SERVING_VALUE = "cgroup.max.depth", "9746"
# A downward-API volume shows that container the pod's annotation runtimehook.io/released, as this file.
RELEASE_FOLDER, RELEASE_FILE = "/run/runtimehook-wait", "released"

REQUIRED_PLUGINS = "required-plugins.noderesource.dev"
# containerd reads the annotation as a YAML list, in which a plugin's name may have its index in front.
_OUR_NAME = re.compile(r"(?<![\w.-])(\d\d-)?runtimehook(?![\w.-])")


def required_plugins(annotations: Mapping[str, str]) -> dict[str, bool]:
    """For each form of containerd's annotation that a pod has, whether it names runtimehook.

    Too many forms count as one for the whole pod, which names runtimehook if any of them does.
    """
    keys = (key for key in annotations if key.partition("/")[0] == REQUIRED_PLUGINS)
    forms = {key: bool(_OUR_NAME.search(annotations[key])) for key in keys}
    return forms if len(forms) <= MOST_CONTAINERS else {REQUIRED_PLUGINS: any(forms.values())}


def binds(required: Mapping[str, bool], container: str) -> bool:
    """Whether this container needs runtimehook. As in containerd, the most specific form of the annotation wins."""
    keys = (f"{REQUIRED_PLUGINS}/container.{container}", f"{REQUIRED_PLUGINS}/pod", REQUIRED_PLUGINS)
    return next((required[key] for key in keys if key in required), False)
