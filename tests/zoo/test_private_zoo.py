"""`--models-dir`, on the example in the docs."""

import json

import pytest
from commands import QUICK, private_zoo

from benchsuite import load_model_by_name
from benchsuite.errors import UsageError


@pytest.fixture
def model(tmp_path):
    return private_zoo(tmp_path)


def test_the_example_is_under_20_lines_and_runs_as_a_suite(shell, model):
    assert sum(len(file.read_text().splitlines()) for file in model.iterdir()) < 20
    (shell.folder / "benchsuite.toml").write_text('models-dir = "mine"')
    shell("install", "mlp")
    shell("run", "--suite", "tabular", "--accuracy", *QUICK[:-1])
    for result, test in zip(shell.results(), ("eval", "train"), strict=True):
        assert (result["spec"]["test"], result["workload_version"], result["accuracy"]["passed"]) == (test, 1, True)
        assert result["profile"]["layers"][0]["forward_flops"] == 2 * 32 * (64 * 256 + 256 * 10)


def test_it_is_listed_with_the_rest(cli, model, tmp_path):
    cli("run", "--list", "--models-dir", "mine", "--json", "out")
    listed = {row["name"]: row for row in json.loads((tmp_path / "out").read_text())}
    assert (listed["mlp"]["domain"], "resnet18" in listed) == ("tabular", True)


def test_a_domain_in_capitals_joins_its_suite(cli, model):
    metadata = model / "metadata.toml"
    metadata.write_text(metadata.read_text().replace('"tabular"', '"Vision"'))
    assert "mlp" in cli("run", "--list", "--suite", "vision", "--models-dir", "mine")


def test_two_zoos_may_share_a_name_and_models_may_share_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # So that the path is restored.
    first, second = private_zoo(tmp_path / "a"), private_zoo(tmp_path / "b")
    (second.parent / "zoo_widths.py").write_text("WIDE = 99")
    source = second / "__init__.py"
    source.write_text("from zoo_widths import WIDE\n" + source.read_text().replace("256", "WIDE"))
    built = [load_model_by_name("mlp", folder.parent)("eval", "cpu") for folder in (first, second)]
    assert [one.module[0].out_features for one in built] == [256, 99]


def test_a_folder_without_the_class(model):
    (model / "__init__.py").write_text("class Net: pass")
    with pytest.raises(UsageError, match="must define a class Model"):
        load_model_by_name("mlp", model.parent)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: model.rename(model.with_name("resnet18")), "already has a resnet18"),
        (lambda model: model.rename(model.with_name("my net; ls")), "only letters, digits"),
        (lambda model: (model / "__init__.py").unlink(), "needs an __init__.py"),
        (lambda model: (model / "metadata.toml").unlink(), "contains no folder with a metadata.toml"),
        (lambda model: (model / "metadata.toml").rename(model.parent / "metadata.toml"), "the folder above"),
        (lambda model: (model / "metadata.toml").write_text('domain = "x"'), "is missing description, library"),
        (lambda model: (model / "metadata.toml").write_text("memory = 4"), "Did you mean memory_gb"),
        (lambda model: (model / "metadata.toml").write_text('cpus = "4"'), "cpus must be a whole number"),
        (lambda model: (model / "metadata.toml").write_text("batch_size = 4"), "batch_size must be cpu and"),
        (lambda model: (model / "metadata.toml").write_text("cpus = 4", "utf-16"), "is not TOML in UTF-8"),
        (lambda model: (model / "metadata.toml").write_text("#" * 2**21), "over 1 MiB"),
        (lambda model: (model / "install.py").write_text("WEIGHTS = 'a.pt'"), "WEIGHTS must be an Asset"),
        (lambda model: (model / "install.py").write_text("import nowhere"), "No module named 'nowhere'"),
    ],
)
def test_a_mistake_is_named(cli, model, damage, message):
    damage(model)
    assert message in cli("run", "--list", "--models-dir", "mine", expect=2)
