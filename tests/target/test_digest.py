import os
import shutil

import pytest

from specdec import load_target
from specdec.checkpoints.adapter import FILES, adapted_digest
from specdec.checkpoints.checkpoint import find_checkpoint
from specdec.store import hashes as digests


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "copy")


def change_a_byte(file):
    """In place, and with the file's old time put back."""
    stat, data = file.stat(), bytearray(file.read_bytes())
    data[-2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_the_digest_is_the_same_in_another_folder_and_beside_other_files(llama, copy):
    (copy / "notes.txt").write_text("an ablation")
    (copy / "results.json").write_text("{}")
    target = load_target(copy, threads=1)
    assert target.digest == find_checkpoint(llama).digest != target.with_layers([0]).digest


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "chat_template.json",
        "additional_chat_templates/tools.jinja",
    ],
)
def test_one_byte_changes_the_digest(copy, name):
    if not (copy / name).exists():
        (copy / name).parent.mkdir(exist_ok=True)
        (copy / name).write_text("{}")
    before = find_checkpoint(copy).digest
    change_a_byte(copy / name)
    assert find_checkpoint(copy).digest != before


def test_the_digest_follows_the_adapter(llama, tmp_path):
    for name in FILES:
        (tmp_path / name).write_text("{}")
    checkpoint = find_checkpoint(llama)
    seen = {adapted_digest(checkpoint, None), adapted_digest(checkpoint, tmp_path)}
    change_a_byte(tmp_path / FILES[1])
    assert len(seen | {adapted_digest(checkpoint, tmp_path)}) == 3


def test_a_large_file_is_read_once_until_it_changes(copy, monkeypatch):
    files, reads, hash_file = [copy / "model.safetensors"], [], digests._hash
    monkeypatch.setattr(digests, "LARGE", 0)
    monkeypatch.setattr(digests, "SETTLED_NS", 0)
    monkeypatch.setattr(digests, "_hash", lambda file: reads.append(file) or hash_file(file))
    before = digests.digest_of(files)
    assert (digests.digest_of(files), reads) == (before, files)
    changed_at = files[0].stat().st_ctime_ns
    change_a_byte(files[0])
    while files[0].stat().st_ctime_ns == changed_at:  # until the file system's clock ticks
        files[0].chmod(0o600)
    assert digests.digest_of(files) != before
