import hashlib
import os
import random
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from supervisor.files import archive
from supervisor.files.archive import (
    MAX_ARCHIVE_BYTES,
    MAX_CHECKPOINT_BYTES,
    pack_checkpoint,
    pack_mount,
    pack_workdir,
)
from supervisor.files.errors import FileError


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "out.tar.gz"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def packed_files(folder, dest):
    pack_workdir(folder, dest)
    with tarfile.open(dest) as tar:
        return {member.name for member in tar if not member.isdir()}


def test_the_same_files_give_the_same_hash_wherever_and_whenever(tmp_path, dest):
    one = tree(tmp_path / "one", {"a": "1", "b/c": "22"})
    two = tree(tmp_path / "two", {"b/c": "22", "a": "1"})
    os.utime(two / "a", (1, 1))
    seen = []
    digest = pack_workdir(one, dest, lambda done, total: seen.append((done, total)))
    assert digest == hashlib.sha256(dest.read_bytes()).hexdigest()
    assert seen == [(1, 3), (3, 3)]
    assert pack_workdir(two, tmp_path / "other.tgz") == digest
    (two / "a").write_text("2")
    assert pack_workdir(two, dest) != digest


def test_modes_links_and_empty_folders_survive_a_safe_extraction(tmp_path, dest):
    root = tree(tmp_path / "w", {"bin/run é.sh": "echo"})
    (root / "bin/run é.sh").chmod(0o755)
    (root / "empty").mkdir()
    (root / "relative").symlink_to("bin/run é.sh")
    (root / "bin/absolute").symlink_to(root / "empty")
    os.mkfifo(root / "pipe")
    pack_workdir(root, dest)
    with tarfile.open(dest) as tar:
        tar.extractall(tmp_path / "x", filter="data")
    assert (tmp_path / "x/relative").stat().st_mode & 0o777 == 0o755
    assert (tmp_path / "x/bin/absolute").readlink() == Path("../empty")
    assert sorted(os.listdir(tmp_path / "x")) == ["bin", "empty", "relative"]


def test_git_the_state_folder_and_the_archive_itself_stay_out(tmp_path, dest, monkeypatch):
    tree(tmp_path, {"a": "", ".git/HEAD": "", "sub/.git": "", "state/key": "", dest.name: ""})
    monkeypatch.setenv("SPOT_HOME", str(tmp_path / "state"))
    assert packed_files(tmp_path, dest) == {"a"}


def test_a_gitignore_saved_on_windows_still_hides_secrets(tmp_path, dest):
    root = tree(tmp_path / "w", {".gitignore": "\ufeff.env\r\nd/\r\n", ".env": "", "d/x": ""})
    assert packed_files(root, dest) == {".gitignore"}


def test_the_enclosing_repositorys_rules_apply_unless_they_hide_the_workdir(tmp_path, dest):
    rules = {".git/info/exclude": "mine", ".gitignore": ".env\nscratch/"}
    root = tree(tmp_path / "r", rules | dict.fromkeys(["w/a", "w/.env", "w/mine", "scratch/a"], ""))
    assert packed_files(root / "w", dest) == packed_files(root / "scratch", dest) == {"a"}


PATTERNS = [
    "*", "*/", "a", "a/", "/a", "b/", "a/b", "a/*", "a/**", "**/b", "a/**/x.log", "*.log", "x.*",
    "/*.py", "b/*.py", "[ab]", "?", "**", "a/**/", "**/", "/*/", "#a", "a ", "\\", "/",
]  # fmt: skip


def test_what_is_ignored_agrees_with_git(tmp_path, dest):
    rng = random.Random(1)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/"]
    root = tmp_path / "w"
    for case in range(120):
        files = {f"{folder}{name}": "" for folder in folders for name in ("x.log", "y.py")}
        for folder in ("", "a/"):
            lines = [rng.choice(["", "", "!"]) + each for each in rng.sample(PATTERNS, 3)]
            files[f"{folder}.gitignore"] = "\n".join(lines)
        tree(root / str(case), files)
    git = ["git", "-C", root, "-c", f"core.excludesFile={os.devnull}"]
    subprocess.run([*git, "init", "-q"], check=True)
    listed = subprocess.check_output([*git, "ls-files", "-o", "--exclude-standard"], text=True)
    assert packed_files(root, dest) == set(listed.split())


def test_a_link_that_leaves_the_workdir_is_named(tmp_path, dest):
    root = tree(tmp_path / "w", {"a": ""})
    (root / "data").symlink_to("..")
    with pytest.raises(FileError, match=r"data' links to a place outside.*gitignore"):
        pack_workdir(root, dest)
    assert not dest.exists()


def test_an_oversized_workdir_is_refused_with_its_biggest_files(tmp_path, dest):
    root = tree(tmp_path / "w", {"small": "1", "data/big": ""})
    os.truncate(root / "data/big", MAX_ARCHIVE_BYTES)
    with pytest.raises(FileError, match=r"(?s)limit of 1,024.0 MiB.*data/big.*small"):
        pack_workdir(root, dest)
    assert not dest.exists()


def test_too_many_files_are_refused_with_their_folder(tmp_path, dest, monkeypatch):
    monkeypatch.setattr(archive, "MAX_ENTRIES", 5)
    root = tree(tmp_path / "w", {"a": ""} | {f"venv/{n}": "" for n in range(9)})
    with pytest.raises(FileError, match="many of them in 'venv'"):
        pack_workdir(root, dest)


@pytest.mark.parametrize("content", ["", "longer"])
def test_a_file_that_changes_size_is_never_packed_in_part(tmp_path, dest, content):
    root = tree(tmp_path / "w", {"a": "1", "b": "22"})
    with pytest.raises(FileError, match="changing these files"):
        pack_workdir(root, dest, lambda *_: (root / "b").write_text(content))
    assert not dest.exists()


@pytest.mark.parametrize("pack", [pack_workdir, pack_mount])
def test_a_missing_path_is_a_clear_error(tmp_path, dest, pack):
    with pytest.raises(FileError, match="absent is missing"):
        pack(tmp_path / "absent", dest)


def test_a_mount_is_one_entry_named_content_and_ignores_nothing(tmp_path, dest):
    root = tree(tmp_path / "d", {".gitignore": "*", "a": "1"})
    pack_mount(root, dest)
    with tarfile.open(dest) as tar:
        assert tar.getnames() == ["content", "content/.gitignore", "content/a"]
    pack_mount(root / "a", dest)
    with tarfile.open(dest) as tar:
        assert (tar.getnames(), tar.extractfile("content").read()) == (["content"], b"1")


def test_an_unreadable_file_is_named(monkeypatch):
    user = os.geteuid()
    # Not tmp_path: root reads anything, and the user it becomes could not enter that.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        monkeypatch.setenv("SPOT_HOME", f"{folder}/state")
        root = tree(Path(folder, "w"), {"locked": "1"})
        root.chmod(0o755)
        (root / "locked").chmod(0)
        try:
            os.seteuid(user or 65534)
            with pytest.raises(FileError, match=r"cannot read .*locked.*permissions"):
                pack_workdir(root, Path(folder, "out.tar.gz"))
        finally:
            os.seteuid(user)


def test_a_checkpoint_is_packed_as_a_mount_is_and_has_a_limit_of_its_own(tmp_path):
    weights, dest = tmp_path / "step-1/weights", tmp_path / "packed"
    weights.parent.mkdir()
    weights.write_bytes(bytes(100_000))

    pack_checkpoint(weights.parent, dest)

    with tarfile.open(dest, "r:gz") as archive:
        assert archive.extractfile("content/weights").read() == bytes(100_000)
    assert dest.stat().st_size > 100_000
    os.truncate(weights, MAX_CHECKPOINT_BYTES + 1)
    with pytest.raises(FileError, match=r"limit of 20,480\.0 MiB.* copy it to a bucket"):
        pack_checkpoint(weights.parent, dest)
