"""Uploads on their way to the bucket, when there is too little room for them."""

import asyncio
import hashlib
import resource
import shutil
import tempfile
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from fastapi import HTTPException
from starlette.requests import ClientDisconnect

from supervisor.api import spool
from supervisor.daemon.errors import RequestError

CHUNK = b"x" * (1 << 20)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    yield tmp_path
    assert not list(tmp_path.iterdir())


def leave_room(monkeypatch, folder, mib, bound):
    def disk_usage(_):
        used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        return SimpleNamespace(free=spool.SPARE_BYTES + (mib << 20) - used)

    if bound == "disk":
        monkeypatch.setattr(spool, "SPARE_BYTES", len(CHUNK))
        monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    else:
        monkeypatch.setattr(spool, "MAX_BYTES", mib << 20)


def upload(to, mib, before_chunk=lambda _: asyncio.sleep(0)):
    async def chunks():
        for number in range(mib):
            await before_chunk(number)
            yield CHUNK

    return to.receive(chunks(), mib << 20, hashlib.sha256(CHUNK * mib).hexdigest())


async def stored_mib(*arguments):
    async with upload(*arguments) as path:
        return path.stat().st_size >> 20


def test_what_the_disk_cannot_hold_is_refused_unread(monkeypatch, folder):
    leave_room(monkeypatch, folder, 4, "disk")
    assert asyncio.run(stored_mib(spool.Spool(), 4)) == 4
    with pytest.raises(RequestError, match=r"no room in .* 5 MiB .* TMPDIR"):
        asyncio.run(stored_mib(spool.Spool(), 5, lambda _: pytest.fail("it was read")))


def test_a_disk_with_less_than_the_usual_reserve_takes_a_small_upload(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 << 20))
    assert asyncio.run(stored_mib(spool.Spool(), 1)) == 1


@pytest.mark.parametrize("bound", ["disk", "total"])
def test_of_two_uploads_that_fit_only_alone_one_is_sent_again(monkeypatch, folder, bound):
    leave_room(monkeypatch, folder, 6, bound)

    async def story():
        shared = spool.Spool()
        both = [stored_mib(shared, 5), stored_mib(shared, 5)]
        results = await asyncio.gather(*both, return_exceptions=True)
        assert sorted(getattr(each, "status_code", each) for each in results) == [5, 429]
        assert await stored_mib(shared, 6) == 6

    asyncio.run(story())


def test_an_upload_counts_until_the_bucket_has_it(monkeypatch, folder):
    leave_room(monkeypatch, folder, 6, "total")

    async def story():
        shared = spool.Spool()
        async with AsyncExitStack() as storing:
            await storing.enter_async_context(upload(shared, 4))
            assert await stored_mib(shared, 2) == 2
            with pytest.raises(HTTPException, match="429"):
                await stored_mib(shared, 3)

    asyncio.run(story())


def test_a_write_that_fails_names_the_folder_and_the_cause():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def fill_the_disk(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(CHUNK), limits[1]))

    try:
        with pytest.raises(RequestError, match=r"no room in .*File too large"):
            asyncio.run(stored_mib(spool.Spool(), 2, fill_the_disk))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("cause", ["cut short", "none of the upload arrived"])
def test_a_sender_that_goes_away_gives_its_room_back(monkeypatch, folder, cause):
    leave_room(monkeypatch, folder, 3, "total")
    shared = spool.Spool()

    async def go_away(number):
        if number == 2 and cause == "cut short":
            raise ClientDisconnect
        if number == 2:
            await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(spool, "SILENCE_S", 0.05)
        with pytest.raises((RequestError, HTTPException), match=cause):
            asyncio.run(stored_mib(shared, 3, go_away))
    assert asyncio.run(stored_mib(shared, 3)) == 3
