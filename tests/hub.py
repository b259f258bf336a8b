"""A local stand-in for the Hugging Face Hub."""

import huggingface_hub.constants
import pytest
import torch


@pytest.fixture(name="hub")
def hub_fixture(tmp_path, monkeypatch):
    """Puts a file into an empty, offline Hugging Face cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(repository, file, content):
        root, commit = tmp_path / "hub" / f"models--nvidia--{repository}", "0" * 40
        (root / "snapshots" / commit / "models").mkdir(parents=True, exist_ok=True)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        torch.save(content, root / "snapshots" / commit / "models" / file)

    return put
