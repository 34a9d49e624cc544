"""What deploy/Containerfile makes, from the guest's own Python: no base image can be pulled."""

from .guest import Guest
from .product import VENV

IMAGE = "localhost/runtimehook:test"

_SCRIPT = f"""
cd "$(mktemp -d)"
python=$(readlink -f /usr/bin/python3)
library=/usr/lib/${{python##*/}}
modules=($library/lib-dynload/_{{ssl,hashlib,ctypes}}* {VENV}/lib/*/site-packages/grpc/_cython/*.so)
needed=$(ldd $python "${{modules[@]}}" 2>/dev/null | grep -o '=> /[^ ]*' | cut -c4- | sort -u)
tar -c -h --hard-dereference -f layer.tar --exclude=test --exclude=sitecustomize.py --exclude='config-3*' \\
    /usr/bin/python3 $library \\
    $needed /lib64/ld-linux-x86-64.so.2 /lib/x86_64-linux-gnu/lib{{dl.so.2,rt.so.1,pthread.so.0}} 2>/dev/null
tar -r -f layer.tar {VENV} 2>/dev/null
read -r digest _ < <(sha256sum layer.tar)
cat >config.json <<END
{{"architecture": "amd64", "os": "linux", "rootfs": {{"type": "layers", "diff_ids": ["sha256:$digest"]}},
 "config": {{"Env": ["PATH={VENV}/bin"], "Entrypoint": ["runtimehook"]}}}}
END
echo '[{{"Config": "config.json", "RepoTags": ["{IMAGE}"], "Layers": ["layer.tar"]}}]' >manifest.json
tar -c layer.tar config.json manifest.json | ctr -n k8s.io images import -
rm -r "$PWD"
"""


def load(guest: Guest) -> None:
    """Needs the project installed. The image lasts until the next reset."""
    guest.run(_SCRIPT, timeout=600)
