"""Follows doctor's fix as an operator would, step by step. `node` has read, write and run."""

import json
import re

import yaml


def apply_fix(node, steps):
    """Takes the steps as `doctor --json` prints them."""
    for step in steps:
        if isinstance(step, dict):
            node.write(step["file"], _edited(node.read(step["file"]), **step))
        elif match := re.fullmatch(r"Copy (\S+), .* to (\S+)\.", step):
            node.write(match[2], node.read(match[1]))
        elif match := re.fullmatch(r"Create (\S+) with the one line `(.*)`\.", step):
            node.write(match[1], f"{match[2]}\n")
        elif match := re.fullmatch(r"Remove (/\S+)\.", step):
            node.run(f"rm -f {match[1]}")
        elif match := re.match(r"Run `(.*?)`", step):
            node.run(match[1])


def _edited(text, file, table, key, value, old="", new="", syntax=""):
    if old:
        assert old in text
        return text.replace(old, new)
    if ".toml" in file:
        return _toml(text, table, key, value)
    content = inner = (json.loads if syntax == "json" else yaml.safe_load)(text) or {}
    *parents, last = key.split(".")
    for parent in parents:
        inner = inner.setdefault(parent, {})
    inner[last] = yaml.safe_load(value)
    return json.dumps(content) if syntax == "json" else yaml.safe_dump(content)


def _toml(text, table, key, value):
    sections = re.split(r"(?m)^(?=[ \t]*\[)", f"\n{text}\n")
    headers = ["", *(one.split("\n")[0].strip().replace("'", '"') for one in sections[1:])]
    if table not in headers:
        return f"{text}\n{table}\n{key} = {value}\n"
    index = headers.index(table)
    header, _, body = re.sub(rf"(?m)^[ \t]*{key}\b.*\n", "", sections[index]).partition("\n")
    sections[index] = f"{header}\n{key} = {value}\n{body}"
    return "".join(sections)
