"""What every kind of bucket promises."""

import os
import shutil
import uuid

import pytest

from tests.support import bucket_servers
from tests.support.checkpointers import JOB, MIB, Machine, noise, read, together
from tests.support.waiting import free_port
from workers.storage.bucket import Bucket, BucketError, TooLarge
from workers.storage.checkpoints.catalog import list_commits
from workers.storage.checkpoints.retention import prune


@pytest.fixture(
    scope="module",
    params=["folder", "moto", "gcs", pytest.param("azurite", marks=pytest.mark.system)],
)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "folder":
        yield bucket_servers.Server(str(folder), {})
    else:
        with getattr(bucket_servers, request.param)(folder) as server:
            yield server


@pytest.fixture
def bucket(server):
    return Bucket(f"{server.url}/{uuid.uuid4().hex}", server.options)


def keys(bucket, prefix=""):
    return [entry.key for entry in bucket.list(prefix)]


@pytest.mark.parametrize("data", [b"", b"text", noise(1, 6 * MIB)], ids=len)
def test_what_was_written_is_read_back_every_way(bucket, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    forms = {"bytes": data, "view": memoryview(data), "file": tmp_path / "file"}
    for name, form in forms.items():
        bucket.put(f"a/{name}", form)

        assert bucket.get(f"a/{name}", len(data)) == data
    assert b"".join(bucket.stream("a/file")) == data
    assert bucket.stat("a/file").size_bytes == len(data)


def test_a_file_that_is_sent_in_parts_is_read_back_whole(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.storage.bucket._MULTIPART_FROM_BYTES", MIB)
    data = noise(2, 11 * MIB)
    (tmp_path / "file").write_bytes(data)

    bucket.put("huge", tmp_path / "file")

    assert bucket.get("huge", len(data)) == data


def test_a_copy_is_an_object_of_its_own(bucket):
    bucket.put("a/source", noise(1))
    bucket.put("c/taken", b"before")

    assert bucket.copy("a/source", "b/new/copy")
    assert bucket.copy("a/source", "c/taken")
    assert not bucket.copy("a/missing", "d/copy")
    bucket.put("a/source", b"changed")
    bucket.delete(["a/source"])

    assert keys(bucket) == ["b/new/copy", "c/taken"]
    assert bucket.get("b/new/copy", MIB) == bucket.get("c/taken", MIB) == noise(1)


def test_a_missing_key_is_an_answer_and_not_an_error(bucket):
    bucket.put("a/b", b"x")

    for key in ("a", "a/c", "c/d"):
        assert bucket.get(key, 1) is None
        assert bucket.get_range(key, 0, 1) is None
        assert list(bucket.stream_range(key, 0, 1)) == []
        assert bucket.stat(key) is None
    assert keys(bucket, "nothing/") == []
    with pytest.raises(BucketError):
        list(bucket.stream("a/c"))


def test_a_missing_bucket_is_an_error_and_not_an_empty_one(server):
    bucket = Bucket(f"{server.url}-gone", server.options)
    if bucket.url.startswith("/"):
        shutil.rmtree(bucket.url)

    for call in (
        lambda: bucket.get("a/b", 1),
        lambda: bucket.get_range("a/b", 0, 1),
        lambda: bucket.list("a/"),
        lambda: bucket.put("a/b", b"x"),
        lambda: bucket.create("a/b", b"x"),
    ):
        with pytest.raises(BucketError, match="-gone"):
            call()


def test_a_range_is_cut_short_where_the_object_ends(bucket):
    bucket.put("digits", b"0123456789")
    bucket.put("empty", b"")

    assert bucket.get_range("digits", 2, 5) == b"234"
    assert bucket.get_range("digits", 8, 20) == b"89"
    assert bucket.get_range("digits", 15, 20) == b""
    assert bucket.get_range("empty", 0, 20) == b""


def test_an_object_over_the_readers_limit_is_refused(bucket):
    bucket.put("key", b"12345")

    with pytest.raises(TooLarge):
        bucket.get("key", 4)


def test_put_replaces_and_create_does_not(bucket):
    assert bucket.create("key", b"first")
    assert not bucket.create("key", b"second")
    assert bucket.get("key", 10) == b"first"

    bucket.put("key", b"third")
    assert bucket.get("key", 10) == b"third"


def test_a_region_may_be_named_for_any_bucket(server):
    bucket = Bucket(f"{server.url}/regional", {"region": "europe-west4"} | server.options)

    assert bucket.create("key", b"x")


def test_a_listing_is_sorted_and_keeps_to_its_folder(bucket):
    for key in ("jobs/ab/x", "jobs/a/z/deep", "jobs/a/y", "jobs/a b/é+%20?&=#"):
        bucket.put(key, b"12")

    assert keys(bucket, "jobs/a/") == keys(bucket, "jobs/a") == ["jobs/a/y", "jobs/a/z/deep"]
    assert keys(bucket, "jobs/a b/") == ["jobs/a b/é+%20?&=#"]
    assert len(keys(bucket)) == 4
    listed, found = bucket.list("jobs/ab/")[0], bucket.stat("jobs/ab/x")
    assert listed.size_bytes == 2
    assert listed.modified_at == pytest.approx(found.modified_at, abs=1)


def test_deleting_goes_on_past_keys_that_are_gone(bucket):
    for key in ("a/1", "a/2", "a/3", "a/4"):
        bucket.put(key, b"x")

    bucket.delete([])
    bucket.delete(["a/0"])
    bucket.delete(iter(["a/0", "a/1", "a/9", "a/2"]))
    assert keys(bucket) == ["a/3", "a/4"]
    bucket.delete(["a/3", "a/4"])
    assert keys(bucket) == []


@pytest.mark.parametrize("key", ["../outside", "a/../../outside", "a//b"])
def test_a_key_cannot_leave_the_bucket(bucket, key):
    with pytest.raises(BucketError):
        bucket.put(key, b"x")
    with pytest.raises(BucketError):
        bucket.get(key, 1)


def test_checkpoints_are_committed_pruned_and_restored(bucket, tmp_path):
    first, second = Machine(tmp_path / "first", bucket), Machine(tmp_path / "second", bucket)
    first.begin(1)
    for step in (1, 2):
        first.commit(f"step-{step}", {"frozen": noise(0, 2 * MIB), "head": noise(step)})
    first.finish()

    assert not prune(bucket, JOB, 1, set(), 0, 0)

    assert [commit.name for commit in list_commits(bucket, JOB)] == ["step-2"]
    assert read(second.begin(2).path) == read(first.checkpoints / "step-2")
    second.finish()


def test_a_server_that_does_not_answer_is_not_a_missing_key():
    bucket = Bucket("s3://training", bucket_servers.s3_options(free_port()))

    with pytest.raises(BucketError, match="cannot read s3://training/key"):
        bucket.get("key", 1)


def test_of_racing_creates_in_a_folder_exactly_one_wins(tmp_path):
    bucket = Bucket(str(tmp_path))

    won = together(lambda n: bucket.create("a/b/key", bytes([n])), range(8))

    assert bucket.get("a/b/key", 1) == bytes([won.index(True)])
    assert won.count(True) == 1
    assert os.listdir(tmp_path / "a/b") == ["key"]


def test_a_folder_bucket_removes_emptied_folders_without_failing_a_writer(tmp_path):
    bucket = Bucket(str(tmp_path))

    def churn(writer):
        for _ in range(50):
            bucket.put(f"jobs/a/b/{writer}", b"x")
            assert f"jobs/a/b/{writer}" in keys(bucket, "jobs/")
            bucket.delete([f"jobs/a/b/{writer}"])

    together(churn, range(4))

    assert os.listdir(tmp_path / "jobs") == []


def test_what_a_killed_writer_left_in_a_folder_is_hidden_and_then_removed(tmp_path):
    for name in ("old#1", "recent#2"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "old#1", (0, 0))

    assert keys(Bucket(str(tmp_path))) == []
    assert os.listdir(tmp_path) == ["recent#2"]
