"""Whatever a user of release b2ea77c could name is still there."""

import re

import pytest
from released.stored import FOLDER
from released.surface import SURFACES


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_has_gone(name):
    today = set(SURFACES[name]())

    def has_moved_into_kwargs(line):
        """Only a call can tell whether it is still taken, and test_program.py makes that call."""
        keyword = re.fullmatch(r"(\S+) takes the keyword (\w+)=.*", line)
        if not keyword or any(each.startswith(f"{keyword[1]} takes the keyword {keyword[2]}=") for each in today):
            return False
        return f"{keyword[1]} takes more keywords" in today

    released = (FOLDER / f"surface-{name}.txt").read_text().splitlines()
    assert released
    # The only further keywords that asgi_app took were those of load, and it now names them.
    of_load = {
        line.replace("load", "asgi_app", 1) for line in released if re.match(r"load takes the keyword \w+=", line)
    }
    if of_load <= today:
        today.add("asgi_app takes more keywords")
    assert [line for line in released if line not in today and not has_moved_into_kwargs(line)] == []
