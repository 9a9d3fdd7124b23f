"""Each part of a script says which names it takes from the parts before it."""

import re

import pytest

from aioflow._stored import scripts

EVERYWHERE = {"R", "S", "BASE", "META", "kind", "ops", "me", "now", "pack", "unpack_"}
PARTS = sorted({part for parts in scripts._TICK_PARTS.values() for part in parts})


def code_of(part):
    return re.sub(r"--.*|'[^'\n]*'", "", scripts.joined((part,)))


def names_in(lists):
    return {name for each in lists for name in re.findall(r"\w+", each)}


def taken_by(part):
    code = code_of(part)
    own = names_in(
        re.findall(r"\b(?:local function |local |for |function[ \w.]*\()([\w, ]+)", code)
    )
    used = set(re.findall(r"(?<![\w.])(\w+)\b(?! = [^\n]*[,}]\n)", code)) - own - EVERYWHERE
    taken = {}
    for parts in scripts._TICK_PARTS.values():
        for other in parts[: parts.index(part)] if part in parts else ():
            defined = names_in(re.findall(r"^local (?:function )?([\w, ]+)", code_of(other), re.M))
            if used & defined:
                taken[other] = used & defined
    return taken


@pytest.mark.parametrize("part", PARTS)
def test_the_header_names_what_the_part_takes(part):
    lines = re.findall(r"^-- From (\w+)\.lua: (.*(?:\n--   .*)*)", scripts.joined((part,)), re.M)
    assert {other: names_in([names]) for other, names in lines} == taken_by(part)
