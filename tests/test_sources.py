"""What no compiler checks, as it sees one source at a time."""

import re
from collections import Counter

from conftest import ROOT


def test_no_two_headers_define_a_type_of_one_name():
    """The linker would give both the same destructor."""
    names = Counter()
    for folder in ROOT.glob("*/CMakeLists.txt"):
        for header in folder.parent.rglob("*.h"):
            text = header.read_text()
            if namespace := re.search(r"^namespace (\S+) \{", text, re.MULTILINE):
                types = re.findall(
                    r"^(?:struct|class|enum class) (\w+)(?: final)?(?: :[^{;]*)? \{", text, re.MULTILINE
                )
                names.update(f"{namespace[1]}::{name}" for name in types)
    assert names["braid::Plan"] == 1
    assert [name for name, count in names.items() if count > 1] == []
