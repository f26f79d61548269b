"""What no compiler checks, as it sees one source at a time."""

import json
import re
from collections import Counter, defaultdict
from pathlib import Path

from conftest import BRAID, ROOT, run


def test_the_build_refuses_an_include_that_points_up_and_a_folder_that_is_not_listed(tmp_path):
    def check(status):
        printed = run(["cmake", f"-Droot={tmp_path}", "-P", ROOT / "cmake/layers.cmake"], status).stderr
        return " ".join(printed.split())

    (tmp_path / "planner/cost").mkdir(parents=True)
    source = tmp_path / "planner/cost/new.cpp"
    source.write_text('#include "planner/cost/new.h"\n#include "support/error.h"\n')
    check(0)
    source.write_text('#include "planner/search/search.h"\n')
    assert "puts planner/search above planner/cost" in check(1)
    (tmp_path / "planner/other").mkdir()
    source.rename(tmp_path / "planner/other/new.cpp")
    assert "add planner/other to the list" in check(1)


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
    assert names["braid::parallel::Plan"] == 1
    assert [name for name, count in names.items() if count > 1] == []


def private_functions(text):
    private = "".join(re.findall(r"^namespace \{$(.*?)^\}  // namespace$", text, re.MULTILINE | re.DOTALL))
    return set(re.findall(r"^\w[^=(\n]*[ &*](\w+)\(", private, re.MULTILINE))


def free_calls(text):
    """The names that are called with no object or scope, less the source's own members and lambdas."""
    code = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", text)
    members = re.findall(r"^\w.*\w::(\w+)\(", code, re.MULTILINE)
    inner = re.findall(r"^ +(?!return|throw|else)[\w:<>, ]+[\w>][&*]? (\w+)(?:\(| = \[)", code, re.MULTILINE)
    return set(re.findall(r"(?<![\w.:>])(\w+)\(", code)) - {*members, *inner}


def test_no_source_calls_a_name_that_is_private_to_another_of_its_target():
    """Sources are compiled in batches, where the other's function could silently be the better overload."""
    clashes, names = [], 0
    # A build folder also keeps the batches of targets that have since moved or shrunk.
    by_target = defaultdict(str)
    for unit in json.loads((Path(BRAID).parent.parent / "compile_commands.json").read_text()):
        if (file := Path(unit["file"])).parent.name == "Unity":
            by_target[file.parent] += file.read_text()
    for batches in by_target.values():
        texts = {source: source.read_text() for source in map(Path, re.findall(r'#include "(.*)"', batches))}
        calls = {source: free_calls(text) for source, text in texts.items()}
        for source, text in texts.items():
            for name in private_functions(text):
                names += 1
                users = [other.name for other in calls if other != source and name in calls[other]]
                clashes += [f"{source.name} {name}: {users}"] if users else []
    assert names > 500
    assert not clashes, "\n".join(sorted(clashes))
