"""Braid from a git URL and from its conda package. Each builds the last commit, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import braid
import pytest
from conftest import BRAID, ROOT, run

builds_braid = pytest.mark.skipif(
    "BRAID_PACKAGE_TESTS" not in os.environ, reason="it builds Braid afresh; set BRAID_PACKAGE_TESTS"
)


@pytest.fixture
def fetching_project(job):
    """The custom model's, with the manual's lines in place of find_package. Gives its build folder."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    source = shutil.copytree(ROOT / "examples/custom_model", job.folder / "source")
    lines = re.search(r"```cmake\n(.*?)```", (ROOT / "docs/installing.md").read_text(), re.DOTALL)[1]
    commit = run(["git", "-C", ROOT, "rev-parse", "HEAD"]).stdout.strip()
    lines = lines.replace("URL-OF-BRAID", ROOT.as_uri()).replace("COMMIT", commit)
    project = source / "CMakeLists.txt"
    project.write_text(project.read_text().replace("find_package(Braid REQUIRED)", lines))
    run(["cmake", "-G", "Ninja", "-S", source, "-B", source / "build", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"])
    return source / "build"


def assert_trains_on_two_ranks(job, program, file, **options):
    settings = ["--set", f"output.dir={job.folder}/out", "--set", "train.steps=20"]
    subprocess.run([*program, "launch", "-n", "2", "train", file, *settings], check=True, **options)
    steps = job.events("step")
    assert [step["world"] for step in steps] == [2] * 20
    assert steps[-1]["loss"] < steps[0]["loss"]


def assert_readmes_python_example_trains(job, python, environment):
    """It has no guard for `__main__`, so a worker that ran it again would print the last line twice."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    (job.folder / "example.py").write_text(example + "print('The package is in', braid.__file__)\n")
    environment = {name: value for name, value in environment.items() if name not in ("PYTHONPATH", "BRAID")}
    options = dict(cwd=job.folder, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    printed = subprocess.run([python, "example.py"], **options).stdout
    assert "2 ranks" in printed
    losses = [float(loss) for loss in re.findall(r"(?m)^step \d+/\d+  loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    (package,) = map(Path, re.findall(r"The package is in (.*)", printed))
    assert package.is_relative_to(job.folder)
    assert (package.parent / "py.typed").exists()


def test_the_python_package_from_a_git_url_trains_with_the_program_on_the_path(job):
    """A new repository, as the checkout may be shallow, and pip's partial clone of such a one can hang."""
    clone, python = job.folder / "repository", job.folder / "venv/bin/python"
    shutil.copytree(
        ROOT / "python/braid", clone / "python/braid", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(ROOT / "pyproject.toml", clone)
    git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=The Python package"]):
        run([*git, *words])
    run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", job.folder / "venv"])
    run([python, "-m", "pip", "install", "--no-index", "--no-build-isolation", f"git+{clone.as_uri()}"])
    shutil.rmtree(clone)
    path = f"{Path(BRAID).parent}:{os.environ['PATH']}"
    assert_readmes_python_example_trains(job, python, os.environ | {"PATH": path})


def test_the_python_package_has_the_programs_version_and_is_the_same_from_either_folder():
    assert run([BRAID, "--version"]).stdout.startswith(f"braid {braid.__version__}\n")
    root, own = (tomllib.loads((each / "pyproject.toml").read_text()) for each in (ROOT, ROOT / "python"))
    root["tool"] = {"setuptools": root["tool"]["setuptools"]}
    root["tool"]["setuptools"]["packages"]["find"]["where"] = ["."]
    assert own == root


def test_a_project_that_fetches_braid_gets_it_optimised_and_without_its_tests(fetching_project):
    commands = json.loads((fetching_project / "compile_commands.json").read_text())
    by_name = {os.path.basename(each["file"]): each["command"].split() for each in commands}
    assert "-O3" in by_name["matmul.cpp"]
    assert "-O3" not in by_name["sorter.cpp"]
    assert "equality_test.cpp" not in by_name
    run([*by_name["sorter.cpp"], "-fsyntax-only"])


@builds_braid
def test_a_program_with_braid_from_a_git_url_trains(job, fetching_project):
    subprocess.run(["cmake", "--build", fetching_project, "--parallel", str(os.cpu_count())], check=True)
    assert_trains_on_two_ranks(job, [fetching_project / "sorter"], fetching_project.parent / "job.toml")


def test_the_recipe_has_the_version_and_libraries_that_are_tested():
    recipe = (ROOT / "packaging/recipe.yaml").read_text()
    assert re.search(r"version: (\S+)", recipe)[1] in run([BRAID, "--version"]).stdout.splitlines()[0]
    libraries = (ROOT / "environment.yml").read_text().split("# Tensors")[1].split("# Tests")[0]
    host = recipe.split("host:")[1].split("# The Python package")[0]
    assert re.findall(r"- (.*)", host) == re.findall(r"- (.*)", libraries)


@builds_braid
def test_the_conda_package_trains_in_a_clean_environment(job):
    clean = {
        name: value
        for name, value in os.environ.items()
        if not re.match("CONDA_|CMAKE_|PYTHONPATH$|CC$|CXX$", name)
    }
    paths = [path for path in clean["PATH"].split(":") if not path.startswith(os.environ["CONDA_PREFIX"])]
    clean["PATH"] = ":".join(paths)
    clone, channel = job.folder / "clone", job.folder / "channel"

    def create(name, *words):
        mamba = ["micromamba", "create", "--yes", "--root-prefix", f"{os.environ['BRAID_CACHE']}/mamba"]
        subprocess.run([*mamba, "-p", job.folder / name, *words, "-c", "conda-forge"], check=True, env=clean)
        return job.folder / name / "bin"

    run(["git", "clone", ROOT, clone])
    tools = create("tools", "rattler-build")
    build = [tools / "rattler-build", "build", "--recipe", clone / "packaging", "--channel", "conda-forge"]
    subprocess.run([*build, "--output-dir", channel], check=True, env=clean)
    installed = create("installed", "braid", "-c", channel.as_uri())
    for leftover in (clone, channel):
        shutil.rmtree(leftover)
    assert_trains_on_two_ranks(job, [installed / "braid"], job.file, env=clean)
    assert_readmes_python_example_trains(job, installed / "python", clean)

    # The program finds its own environment's Python, though that is not on the PATH.
    (job.folder / "my_data.py").write_text("texts = [list(b'rope walk')] * 7")
    words = job.words(
        "train", job.file, dict(data="{format='python', train='my_data:texts'}", output__dir="python")
    )
    subprocess.run([installed / "braid", *words], check=True, env=clean)
