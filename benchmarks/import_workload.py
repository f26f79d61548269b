"""Imports the model that a job of imported.py names in model.from, as a user would."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import peer_models
import runs
import torch
from braid.exporter.export import export
from resnet import ResNet18


def import_transformers_model(source: str, folder: Path) -> None:
    subprocess.run([sys.executable, "-m", "braid", "import", source, folder], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help='"llama", "resnet18" or a Hub name')
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    options.folder.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    if options.name == "resnet18":
        sample = {"images": torch.randn(2, 3, 224, 224)}
        print(export(ResNet18(), sample, options.folder, task="image_classification"))
    elif options.name == "llama":
        with tempfile.TemporaryDirectory() as source:
            peer_models.TextModel(runs.read_job("llama")["model"]).model.save_pretrained(source)
            import_transformers_model(source, options.folder)
    else:
        import_transformers_model(options.name, options.folder)


if __name__ == "__main__":
    main()
