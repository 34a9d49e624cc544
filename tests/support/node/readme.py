"""The README's code blocks, which the tests run as they are written there."""

import re

from tests.support import PROJECT

PINNED = "Pin a database"


def blocks(language, *titles):
    """The code blocks of the sections with these titles."""
    sections = (PROJECT / "README.md").read_text().split("\n## ")
    text = "".join(one for one in sections if one.partition("\n")[0] in titles)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def first_instruction(output):
    """The CPUs and the quota that the README's pod prints."""
    return re.search(r"Cpus_allowed_list:\s(\S+)\n(\S+) \d+\n", output).groups()
