"""Users on a real Redis and bucket, where the test does to the bucket what a job could."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from redis import RedisError

from supervisor.daemon.errors import NotFound, RequestError, WrongState
from supervisor.daemon.state import roster, users
from supervisor.daemon.state.mirror import Rebuilding
from supervisor.daemon.state.redis_server import connector
from supervisor.daemon.state.redis_store import RedisStore
from supervisor.daemon.state.users import Users
from tests.support.redis_server import RedisServer
from workers.storage.bucket import Bucket


class World:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.root = folder / "bucket"
        self.root.mkdir()
        self.store = RedisStore(server.client, "spot:")
        self.empty_redis()

    def daemon(self, home="a", key="the key", deployment="prod", url=None):
        (self.folder / home).mkdir(exist_ok=True)
        redis = connector(url or self.server.url)()
        return Users(
            bucket=Bucket(str(self.root)),
            redis=redis,
            redis_prefix="spot:",
            epoch=RedisStore(redis, "spot:").epoch,
            home=self.folder / home,
            secrets_key=key,
            deployment=deployment,
        )

    def empty_redis(self):
        self.server.client.flushall()
        self.store.end_rebuild(self.store.begin_rebuild())

    @property
    def stored(self):
        [path] = (self.root / "users").iterdir()
        return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def world(tmp_path, server, monkeypatch):
    monkeypatch.setattr(users, "CHECK_BUCKET_EVERY_S", 0)
    return World(tmp_path, server)


def add(daemon, name, admin=False):
    return daemon.add(name, admin, by="admin")[1]


def who(daemon, token):
    user = daemon.holder(token)
    return user.name if user and user.removed_at is None else None


def test_another_daemon_knows_of_an_addition_and_a_removal_at_once(world):
    a, b = world.daemon("a"), world.daemon("b")
    assert b.current() == []
    token = add(a, "ada")
    assert who(b, token) == "ada"
    a.remove("ada", by="admin")
    assert (who(b, token), b.current()) == (None, [])


def test_a_token_is_stored_nowhere(world):
    token = add(world.daemon(), "ada").encode()
    copies = [path.read_bytes() for path in world.folder.rglob("*") if path.is_file()]
    [key] = world.server.client.keys("spot:users:*")
    copies += world.server.client.hvals(key)
    assert [(b'"ada"' in copy, token[5:] in copy) for copy in copies] == [(True, False)] * 3


def test_with_no_users_nothing_is_written(world):
    world.daemon().tick()
    assert [path for path in world.folder.rglob("*") if path.is_file()] == []


def test_the_bucket_alone_brings_users_and_removals_back(world):
    first = world.daemon("lost")
    ada, bob = add(first, "ada"), add(first, "bob")
    first.remove("bob", by="admin")
    world.empty_redis()
    new = world.daemon("new")
    assert (who(new, ada), who(new, bob)) == ("ada", None)


@pytest.mark.parametrize("survivor", ["Redis", "the state folder", "another's state folder"])
def test_an_old_record_that_is_put_back_revives_nobody(world, survivor):
    a, b = world.daemon("a"), world.daemon("b")
    token = add(a, "ada")
    old = world.stored.read_bytes()
    a.remove("ada", by="admin")
    b.tick()
    newest = world.stored.read_bytes()

    world.stored.write_bytes(old)
    if survivor != "Redis":
        world.empty_redis()
    restarted = world.daemon({"Redis": "new", "the state folder": "a"}.get(survivor, "b"))

    assert who(restarted, token) is None
    restarted.tick()
    assert world.stored.read_bytes() == newest


def test_a_removal_that_redis_lost_is_read_from_the_bucket_before_the_next_request(world):
    a, b = world.daemon("a"), world.daemon("b")
    token = add(a, "ada")
    assert who(b, token) == "ada"
    a.remove("ada", by="admin")
    world.server.client.flushall()
    with pytest.raises(Rebuilding):
        b.holder(token)
    world.empty_redis()
    assert who(b, token) is None


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data.replace(b'"admin":false', b'"admin":true'),
        lambda data: data.replace(b"ada", b"tmp").replace(b"bob", b"ada").replace(b"tmp", b"bob"),
        lambda data: data[:-20],
        lambda data: b"",
        lambda data: data + b" " * roster.MAX_ROSTER_BYTES,
    ],
    ids=["promoted", "swapped", "cut short", "emptied", "enormous"],
)
def test_a_changed_record_is_ignored_and_mended(world, edit):
    a = world.daemon("a")
    ada = add(a, "ada")
    add(a, "bob", admin=True)
    good = world.stored.read_bytes()
    world.stored.write_bytes(edit(good))
    world.empty_redis()

    stranger = world.daemon("new")
    assert stranger.current() == []
    a.tick()
    assert world.stored.read_bytes() == good
    assert (who(stranger, ada), stranger.holder(ada).admin) == ("ada", False)


def test_a_deleted_record_locks_nobody_out_and_is_written_again(world):
    a = world.daemon()
    token = add(a, "ada")
    shutil.rmtree(world.root / "users")
    assert who(world.daemon("new"), token) == "ada"
    a.tick()
    assert b'"ada"' in world.stored.read_bytes()


@pytest.mark.parametrize("other", [{"key": "another key"}, {"deployment": "staging"}])
def test_another_deployment_s_record_is_neither_believed_nor_overwritten(world, other):
    add(world.daemon("a"), "ada")
    ours, good = world.stored, world.stored.read_bytes()
    token = add(world.daemon("b", **other), "eve", admin=True)
    assert ours.read_bytes() == good

    [theirs] = set(ours.parent.iterdir()) - {ours}
    shutil.copy(theirs, ours)
    assert who(world.daemon("new"), token) is None


def test_a_name_that_is_added_again_does_not_revive_its_old_token_or_role(world):
    a = world.daemon()
    old = add(a, "ada", admin=True)
    before = world.stored.read_bytes()
    a.remove("ada", by="admin")
    new = add(a, "ada")
    world.stored.write_bytes(before)
    a.tick()
    assert (who(a, old), who(a, new)) == (None, "ada")
    assert [(user.name, user.admin) for user in a.current()] == [("ada", False)]


def test_tokens_work_and_are_revoked_while_the_bucket_is_out(world):
    a, b = world.daemon("a"), world.daemon("b")
    ada, bob = add(a, "ada"), add(a, "bob")
    b.tick()
    away = world.root.rename(world.folder / "away")
    a.remove("bob", by="admin")
    assert (who(b, ada), who(b, bob)) == ("ada", None)

    away.rename(world.root)
    a.tick()
    world.empty_redis()
    assert who(world.daemon("new"), bob) is None


def test_without_redis_no_token_is_taken_on_trust(world):
    token = add(world.daemon(), "ada")
    cut_off = world.daemon(url=f"unix://{world.folder}/none.sock")
    assert cut_off.last_known(token).name == "ada"
    with pytest.raises(RedisError):
        cut_off.holder(token)


def test_daemons_that_add_at_once_lose_nobody_and_give_a_name_one_token(world):
    daemons = [world.daemon(home) for home in "abc"]

    def add_two(number):
        add(daemons[number], f"user{number}")
        with suppress(WrongState):
            return add(daemons[number], "ada")
        return None

    with ThreadPoolExecutor(3) as threads:
        assert len(list(filter(None, threads.map(add_two, range(3))))) == 1
    for daemon in daemons:
        assert [user.name for user in daemon.current()] == ["ada", "user0", "user1", "user2"]


def test_what_cannot_be_done_is_refused_and_a_removal_never_is(world, monkeypatch):
    monkeypatch.setattr(roster, "MAX_TOKENS", 1)
    a = world.daemon()
    add(a, "ada")
    with pytest.raises(WrongState, match="1 tokens in all"):
        add(a, "bob")
    with pytest.raises(RequestError, match="pick another name"):
        add(a, "admin")
    with pytest.raises(RequestError, match="change `token`"):
        a.remove("admin", by="admin")
    with pytest.raises(NotFound):
        a.remove("bob", by="admin")
    assert a.remove("ada", by="admin") == a.remove("ada", by="admin")
