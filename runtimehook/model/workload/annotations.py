"""The names of the annotations that runtimehook reads, and which of a pod's annotations it keeps."""

import hashlib
import re
from collections.abc import Mapping

from runtimehook.model.settings import Setting, annotation_name
from runtimehook.model.workload.bounds import LONGEST_VALUE, MOST_ANNOTATIONS, MOST_BYTES, MOST_UNKNOWN, UNREAD, size_of

RESOURCE_STATUS = "scheduling.koordinator.sh/resource-status"
BATCH_SPEC = "node.koordinator.sh/extended-resource-spec"
MEMORY_QOS = "koordinator.sh/memoryQOS"
CPU_BURST = "koordinator.sh/cpuBurst"
KOORDINATOR_KEYS = (RESOURCE_STATUS, BATCH_SPEC, MEMORY_QOS, CPU_BURST)
DOMAIN = "runtimehook.io"
STAMP_KEY = f"{DOMAIN}/stamp"
# The admission policy lists in the first which parts it has added. `release` sets the second to "true".
ADDED, RELEASED = f"{DOMAIN}/added", f"{DOMAIN}/released"
ADVISE = f"{DOMAIN}/advise"
NOTES = (ADDED, RELEASED, ADVISE)  # These ask for no setting.
_SHOWN = 64
_LIKE_REQUIRE = re.compile("req(?!uest)|rqu|equi", re.IGNORECASE)
_KEY_OF = {annotation_name(key): str(key) for key in (*(one for one in Setting if one.row.parse), "require")}
_POD_WIDE = {f"{DOMAIN}/{name}": key for name, key in _KEY_OF.items()}
_PER_CONTAINER = {f"{name}.{DOMAIN}": key for name, key in _KEY_OF.items()}
_PREFIXES = (*_POD_WIDE, *_PER_CONTAINER, *KOORDINATOR_KEYS, STAMP_KEY)


def split_annotation(name: str) -> tuple[str, str | None] | None:
    """The rule key that an annotation sets, and its container; None for that if it is for the whole pod."""
    if name in _POD_WIDE:
        return _POD_WIDE[name], None
    prefix, _, container = name.partition("/")
    return (_PER_CONTAINER[prefix], container) if prefix in _PER_CONTAINER else None


def is_released(annotations: Mapping[str, str]) -> bool:
    return annotations.get(RELEASED) == "true"


def wants_advice(annotations: Mapping[str, str]) -> bool:
    return annotations.get(ADVISE, "").strip().lower() != "false"


def container_annotations(container: str, settings: Mapping[Setting, str]) -> dict[str, str]:
    """The annotations that ask for these settings for one container."""
    return {f"{annotation_name(key)}.{DOMAIN}/{container}": text for key, text in settings.items()}


def resembles_require(name: str) -> bool:
    """Whether an unknown annotation was probably meant to be `require`."""
    prefix, _, tail = name.partition("/")
    return bool(_LIKE_REQUIRE.search(tail if prefix.count(".") < 2 else prefix))


def short_stamp(text: str) -> str:
    """A stamp on a pod is forged, and is only ever compared with a container's. A digest is enough for that."""
    return text if len(text) <= _SHOWN else hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def own_annotations(annotations: Mapping[str, str]) -> dict[str, str]:
    """Only the annotations meant for us. The others can be large and can hold secrets, so they are never kept.

    Of those that look like ours and are not, a few are kept, for a warning. A value past a limit becomes UNREAD.
    """
    kept, asking, unknown = {}, {}, []
    for name in annotations:
        if name in NOTES:
            kept[name] = annotations[name][:_SHOWN]
        elif not name.startswith(_PREFIXES) or not (split_annotation(name) or name in (*KOORDINATOR_KEYS, STAMP_KEY)):
            if "runtimehook" in name.lower().replace("-", ""):
                unknown.append(name)
        elif name == STAMP_KEY:
            kept[name] = short_stamp(annotations[name])
        elif name in KOORDINATOR_KEYS:
            most = MOST_BYTES if name == BATCH_SPEC else LONGEST_VALUE
            kept[name] = text if size_of(text := annotations[name]) <= most else UNREAD
        else:
            asking[name] = text if len(text := annotations[name]) <= LONGEST_VALUE else UNREAD
    if len(asking) > MOST_ANNOTATIONS or sum(map(size_of, asking.values())) > MOST_BYTES:
        # Every setting that they name is then refused for the whole pod.
        keys = {parts[0] for parts in map(split_annotation, asking) if parts}
        asking = {name: UNREAD for name, key in _POD_WIDE.items() if key in keys}
    # A misspelt `require` goes first, so that other misspellings cannot hide it.
    for name in sorted(unknown, key=lambda name: (not resembles_require(name), name))[:MOST_UNKNOWN]:
        kept[name] = annotations[name][:_SHOWN]
    return dict(sorted((kept | asking).items()))
