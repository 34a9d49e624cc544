"""Gets API objects through kubectl, so that its flags, contexts and credential plugins all work.

`kubectl get -o json` holds the whole list in memory before it prints any of it. So a list is read with
`kubectl get --raw`, one page at a time.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, Any, NoReturn
from urllib.parse import quote, urlencode, urlsplit

import click
import msgspec

from runtimehook.clients.kubernetes.objects import Json
from runtimehook.clients.kubernetes.pages import Page, Pager
from runtimehook.clients.kubernetes.session import decode
from runtimehook.model.cluster import RULE_RESOURCE, api_root
from runtimehook.model.errors import printable

# Twice kubectl's own page, because each page starts kubectl and its credential plugin again.
_PAGE = 1000
# The flags of `kubectl get` that take no value.
_SWITCHES = (
    "-A",
    "--all-namespaces",
    "--disable-compression",
    "--ignore-not-found",
    "--insecure-skip-tls-verify",
    "--match-server-version",
    "--warnings-as-errors",
)
# With these flags, kubectl itself chooses or sorts the objects.
_UNPAGED = ("--sort-by", "--filename", "-f", "--kustomize", "-k", "--subresource")
# How kubectl's own error begins. Anything before it is a warning, or a credential plugin's prompt.
_ERROR = re.compile(rb"(?m)^(Error from server|error: |Unable to connect|The connection to the server)")
_LONGEST_ERROR = 600
_CLUSTER_WIDE = ("nodes", RULE_RESOURCE)
Objects = Iterator[Json]


class Failed(click.ClickException):
    """kubectl has failed. The message is its own, and so has the text of the API server or of a gateway before it."""

    def show(self, file: IO[Any] | None = None) -> None:
        click.echo(printable(self.message), err=True)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise click.UsageError(message)


def get(kind: str, arguments: Sequence[str]) -> Objects:
    """`kind` is a resource, such as pods. Without a namespace or a name, all namespaces are listed. Raises Failed."""
    selection, others = _take(arguments, "--selector -l", "--field-selector", "--chunk-size", "--namespace -n")
    everywhere = kind not in _CLUSTER_WIDE and selection.namespace is None and not has_names(arguments)
    unpaged = has_names(arguments) or selection.namespace == "" or any(w.split("=")[0] in _UNPAGED for w in others)
    if unpaged or _raw_drops_server_path(others):
        try:
            yield from _unpaged(kind, [*arguments, *["--all-namespaces"] * everywhere])
        except Failed as error:
            if not (has_names(arguments) and "(Forbidden)" in error.message):
                raise
            yield from _by_listing(kind, arguments)
        return
    in_one = (
        kind not in _CLUSTER_WIDE
        and not everywhere
        and not {"-A", "--all-namespaces", "--all-namespaces=true"} & {*others}
    )
    scope = f"/namespaces/{quote(selection.namespace, safe='')}" if in_one else ""
    query = {
        "labelSelector": selection.selector,
        "fieldSelector": selection.field_selector,
        "limit": selection.chunk_size or _PAGE,
    }
    pager = Pager({name: str(value) for name, value in query.items() if value})
    while pager.query is not None:
        raw = f"--raw={api_root(kind)}{scope}/{kind}?{urlencode(pager.query)}"
        # No variable holds the page, so that two pages are never in memory together.
        yield from map(decode, pager.read(_decode(kubectl("get", *others, raw))))


def one_pod(arguments: Sequence[str], command: str) -> Json:
    pods = list(islice(get("pods", arguments), 2)) if has_names(arguments) else []
    if len(pods) != 1:
        raise click.UsageError(f"name one pod, as in: kubectl runtimehook {command} -n NAMESPACE POD")
    return pods[0]


def _unpaged(kind: str, arguments: Sequence[str]) -> Objects:
    text = kubectl("get", kind, *arguments, "--output=json")
    items = _decode(text).items
    return map(decode, [text] if items is None else items)  # one name gives no list


def _by_listing(kind: str, arguments: Sequence[str]) -> Objects:
    """Finds named objects for a user who may list them, but lacks the verb `get`."""
    flags = _without_names(arguments)
    for name in (word for word, is_name in zip(arguments, _names(arguments), strict=True) if is_name):
        found = list(_unpaged(kind, [*flags, f"--field-selector=metadata.name={name}"]))
        if not found and "--ignore-not-found" not in flags:
            raise Failed(f'Error from server (NotFound): {kind} "{name}" not found')
        yield from found


def _decode(text: bytes) -> Page:
    try:
        return msgspec.json.decode(text or b'{"items": []}', type=Page)  # --ignore-not-found prints nothing
    except msgspec.DecodeError as error:
        raise click.ClickException(f"kubectl did not print Kubernetes objects: {error}") from error


def _take(arguments: Sequence[str], *flags: str) -> tuple[argparse.Namespace, list[str]]:
    """The values of the flags, each given by its spellings, and the other arguments."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    for spellings in flags:
        parser.add_argument(*spellings.split())
    return parser.parse_known_args(arguments)


def _names(arguments: Sequence[str]) -> list[bool]:
    """Tells for each word whether it is a name, which neither is a flag nor could be the value of one."""
    return [
        not word.startswith("-") and ("=" in before or before in _SWITCHES or not before.startswith("-"))
        for before, word in zip(("", *arguments), arguments, strict=False)
    ]


def _without_names(arguments: Sequence[str]) -> list[str]:
    return [word for word, is_name in zip(arguments, _names(arguments), strict=True) if not is_name]


def has_names(arguments: Sequence[str]) -> bool:
    return any(_names(arguments))


def narrows(arguments: Sequence[str]) -> bool:
    """Whether the arguments may choose only some of a namespace's objects."""
    selection, _ = _take(arguments, "--selector -l", "--field-selector")
    return bool(selection.selector or selection.field_selector) or has_names(arguments)


def connection_flags(arguments: Sequence[str]) -> list[str]:
    """The arguments that choose the cluster and the user, without those that choose objects."""
    choosing = "--selector -l", "--field-selector", "--chunk-size", "--namespace -n", "--sort-by"
    _, others = _take(_without_names(arguments), *choosing)
    return [word for word in others if word.split("=")[0] not in ("-A", "--all-namespaces", "--ignore-not-found")]


def _raw_drops_server_path(arguments: Sequence[str]) -> bool:
    """Behind Rancher and other gateways, a path in the server's URL chooses the cluster.

    Before kubectl 1.34, `--raw` leaves that path out, and so it would ask the wrong cluster.
    """
    release = re.search(rb'"gitVersion": "v1\.(\d+)', kubectl("version", "--client", "--output=json"))
    if release and int(release[1]) >= 34:
        return False
    given, _ = _take(arguments, "--server -s", "--cluster", "--context", "--kubeconfig")
    file = [f"--kubeconfig={given.kubeconfig}"] if given.kubeconfig else []
    config = msgspec.json.decode(kubectl("config", "view", *file, "--output=json"))

    def entry(kind: str, name: str | None) -> Json:
        return next((one[kind] for one in config.get(f"{kind}s") or () if one["name"] == name), {})

    context = entry("context", given.context or config.get("current-context"))
    server: str = given.server or entry("cluster", given.cluster or context.get("cluster")).get("server", "")
    return bool(urlsplit(server if "://" in server else f"//{server}").path.strip("/"))


def kubectl(*arguments: str) -> bytes:
    """Passes on at once what kubectl says besides its error, because a credential plugin may be prompting."""
    with tempfile.TemporaryFile() as out:
        try:
            process = subprocess.Popen(["kubectl", *arguments], bufsize=0, stdout=out, stderr=subprocess.PIPE)
        except FileNotFoundError as error:
            raise click.ClickException("kubectl is not on PATH") from error
        with process:
            error_text = b""
            while process.stderr and (said := process.stderr.read(65536)):
                passed = 0 if error_text else found.start() if (found := _ERROR.search(said)) else len(said)
                click.echo(said[:passed].decode(errors="replace"), err=True, nl=False)
                error_text += said[passed:]
        if process.returncode:
            words = " ".join(error_text.decode(errors="replace").split())[:_LONGEST_ERROR]
            raise Failed(words or f"kubectl has failed with status {process.returncode}")
        out.seek(0)
        return out.read()
