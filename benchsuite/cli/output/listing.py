"""`run --list`."""

import json
from collections.abc import Sequence
from pathlib import Path

from benchsuite.document.table import Table
from benchsuite.document.text import as_text
from benchsuite.results.atomic import write_output
from benchsuite.results.units import scaled
from benchsuite.zoo import registry
from benchsuite.zoo.assets import Asset


def _state(asset: Asset | None, otherwise: str) -> str:
    if asset is None:
        return otherwise
    return "installed" if asset.is_installed() else "not installed"


def list_models(names: Sequence[str], models_dir: Path | None, json_file: Path | None) -> None:
    rows, records = [], []
    for name in names:
        about, needs = registry.metadata_of(name, models_dir), registry.needs_of(name, models_dir)
        records.append({"name": name, "domain": about.domain, "library": about.library, "tests": about.tests})
        assets = [_state(needs.weights, "random"), _state(needs.dataset, "synthetic")]
        rows.append(
            [
                name,
                about.domain,
                about.library,
                scaled(about.parameters),
                ",".join(about.tests),
                *assets,
                ",".join(about.suites),
            ]
        )
    headers = "Model", "Domain", "Library", "Parameters", "Tests", "Weights", "Data", "Suites"
    print(as_text(Table.of_rows(headers, rows, right=["Parameters"])))
    if json_file:
        write_output(json_file, json.dumps(records, indent=2).encode() + b"\n")
