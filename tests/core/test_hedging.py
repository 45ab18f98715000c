"""Where a service's replicas go, and when it buys a spare. tests/sim replays whole days of it."""

from collections import Counter

import pytest
from msgspec.structs import replace

from supervisor.core.admission import downtime, hedging, zones
from supervisor.core.admission.downtime import Downtime
from supervisor.core.admission.replicas import Replica, Target
from supervisor.core.machines.pools import PoolOffer, PoolStats

NOW, HOUR, BOOT_S = 1_000_000, 3600, 120
THREE = Target(replicas=3)


def offer(pool, spot_price=1, notice_s=0):
    provider, region, zone = pool.split("/") if "/" in pool else ("aws", "east", pool)
    return PoolOffer(
        pool=pool,
        provider=provider,
        region=region,
        zone=zone,
        instance_type="gpu",
        spot_price=spot_price,
        on_demand_price=3,
        boot_s=BOOT_S,
        notice_s=notice_s,
    )


ABC = [offer(zone) for zone in "abc"]


def ready(name, age_s=HOUR, market="spot", **more):
    """In the zone that its name begins with."""
    since = NOW - age_s
    fields = {"state": "ready", "since": since, "ready_at": since + BOOT_S} | more
    return Replica(id=name, market=market, pools=(name[0],), **fields)


def booting(name, age_s=0, **more):
    return ready(name, age_s, state="booting", ready_at=None, **more)


def refused(name, pools):
    return Replica(id=name, market="spot", pools=tuple(pools), state="refused", since=NOW - 1)


def refusing(pools):
    return {f"{pool} spot": PoolStats(refusals_in_a_row=1, refused_at=NOW) for pool in pools}


def plan(target=THREE, replicas=(), offers=ABC, stats=None, owed_s=0):
    account = Downtime(reached=target.replicas, since=NOW, owed_s=owed_s)
    return hedging.plan(target, list(replicas), offers, stats or {}, account, NOW)


def firsts(planned, market="spot"):
    return [place.pools[0] for place in planned.add if place.market == market]


def test_replicas_spread_over_clouds_then_regions_then_zones():
    pools = ["aws/east/a", "aws/east/b", "aws/west/a", "gcp/central/a"]
    order = firsts(plan(Target(replicas=5), offers=[offer(pool) for pool in pools]))
    assert order == ["aws/east/a", "gcp/central/a", "aws/west/a", "aws/east/b", "gcp/central/a"]


def test_the_base_is_on_demand_and_spot_goes_to_the_other_zones():
    planned = plan(Target(replicas=3, on_demand_base=1, availability=0.99))
    assert (firsts(planned, "on-demand"), firsts(planned)) == (["a"], ["b", "c"])


def test_a_much_dearer_zone_is_a_last_resort_and_one_above_on_demand_is_none():
    planned = plan(offers=[offer("a"), offer("b", 2), offer("c", 4)])
    assert [place.pools for place in planned.add] == [("a", "b")] * 3


def test_a_whole_service_is_left_alone():
    planned = plan(Target(replicas=3, availability=0.99), map(ready, ["a1", "b1", "c1"]))
    assert (planned.add, planned.redirect, planned.release) == ((), {}, ())


def test_a_replica_under_notice_is_replaced_elsewhere_and_serves_until_that_is_ready():
    replicas = [ready("a1", leaves_at=NOW + 120), ready("b1"), ready("c1")]
    [place] = plan(replicas=replicas).add
    assert (place.market, set(place.pools)) == ("spot", {"b", "c"})
    assert plan(replicas=[*replicas, booting("b2")]).release == ()
    assert plan(replicas=[*replicas, ready("b2")]).release == ("a1",)


def test_on_demand_covers_for_spot_only_until_spot_is_ready_again():
    two, dry = [ready("a1"), ready("b1")], refusing("abc")
    planned = plan(replicas=[*two, refused("x", "abc")], stats=dry)
    assert ([place.market for place in planned.add], planned.release) == (["on-demand"], ())
    covered = [*two, ready("a2", market="on-demand")]
    assert plan(replicas=[*covered, refused("x", "abc")], stats=dry).add == ()
    assert plan(replicas=[*covered, booting("c1")]).release == ()
    assert plan(replicas=[*covered, ready("c1", BOOT_S)]).release == ("a2",)


@pytest.mark.parametrize(("cover_age_s", "released"), [(100, ()), (10, ("a2",))])
def test_cover_that_is_booting_stays_only_if_it_will_be_ready_first(cover_age_s, released):
    cover = booting("a2", cover_age_s, market="on-demand")
    assert plan(replicas=[ready("a1"), ready("b1"), cover, booting("c1", 50)]).release == released


def test_a_launch_that_gets_no_answer_is_covered_in_the_end():
    asking = replace(refused("x", "abc"), state="asking", since=NOW - 10)
    planned = plan(Target(replicas=1), [asking])
    assert (planned.add, planned.wake_at) == ((), asking.since + zones.PATIENCE_S)
    overdue = replace(asking, since=NOW - zones.PATIENCE_S)
    assert firsts(plan(Target(replicas=1), [overdue]), "on-demand") == ["a"]


def test_a_retiring_base_replica_waits_for_an_on_demand_one():
    target = Target(replicas=1, on_demand_base=1)
    old = ready("a1", market="on-demand", retiring=True)
    assert firsts(plan(target, [old]), "on-demand")
    new = booting("b1", market="on-demand")
    assert "a1" not in plan(target, [old, new, ready("c1")]).release
    assert plan(target, [old, replace(new, state="ready")]).release == ("a1",)


def test_an_old_replica_goes_before_the_one_that_has_passed_an_updates_trial():
    old = {"market": "on-demand", "outdated": True}
    replicas = [ready("a1", retiring=True, **old), ready("a2", **old)]
    tried = ready("a3", BOOT_S, market="on-demand")
    assert plan(Target(replicas=2, on_demand_base=1), [*replicas, tried]).release == ("a2",)


def test_cover_gives_way_to_spot_in_the_only_zone_even_if_that_saves_little():
    replicas = [ready("a1"), ready("a2", market="on-demand")]
    assert firsts(plan(Target(replicas=2), replicas, [offer("a", spot_price=2.5)])) == ["a"]


def test_scaling_down_takes_from_the_fullest_zone():
    assert plan(replicas=map(ready, ["a1", "a2", "b1", "c1"])).release == ("a2",)


def test_a_target_that_one_outage_would_break_gets_cover_for_any_one_zone():
    planned = plan(Target(replicas=3, availability=0.9999))
    assert sorted(Counter(firsts(planned)).values()) == [1, 2, 2]
    assert len(planned.add) == 5


@pytest.mark.parametrize(("started", "waiting"), ["ab", "ba"])
def test_of_two_spot_machines_that_pay_only_together_the_first_waits_for_the_other(
    started, waiting
):
    target = Target(replicas=2, on_demand_base=1, availability=0.9999)
    steady = [ready("a1", market="on-demand"), ready("b1", market="on-demand")]
    replicas = [*steady, booting(f"{started}2"), refused("x", waiting)]
    planned = plan(target, replicas, ABC[:2], owed_s=HOUR)
    assert (planned.add, planned.release) == ((), ())
    dry = plan(target, replicas, ABC[:2], refusing(waiting), owed_s=HOUR)
    assert dry.release == (f"{started}2",)


def test_with_one_zone_such_a_target_costs_no_more_than_on_demand():
    planned = plan(Target(replicas=3, availability=0.9999), offers=ABC[:1])
    assert [place.market for place in planned.add] == ["on-demand"] * 3


def test_a_spare_is_bought_once_the_allowance_is_used_up_and_joins_the_oldest_zone():
    target = Target(replicas=3, availability=0.99)
    replicas = [ready("a1", 1800), ready("b1", 90 * HOUR), ready("c1", 1800)]
    assert plan(target, replicas).add == ()
    assert [place.pools for place in plan(target, replicas, owed_s=864).add] == [("b",)]
    assert plan(target, [*replicas, ready("b2", 600)]).release != ()


def test_no_spare_is_bought_where_the_notice_covers_the_boot():
    offers = [offer(zone, notice_s=BOOT_S) for zone in "abc"]
    replicas = map(ready, ["a1", "b1", "c1"])
    assert plan(Target(replicas=3, availability=0.99), replicas, offers, owed_s=864).add == ()


def test_a_service_in_one_zone_moves_a_replica_out_when_its_allowance_permits():
    target, crowded = Target(replicas=3, availability=0.99), [ready(f"a{n}") for n in "123"]
    assert plan(target, crowded).add == ()
    [place] = plan(target, crowded, owed_s=-864).add
    assert set(place.pools) == {"b", "c"}
    assert plan(target, [*crowded, ready("b1", BOOT_S)], owed_s=-864).release == ("a3",)


def test_a_machine_whose_pool_is_no_longer_offered_serves_on():
    planned = plan(Target(replicas=1, availability=0.99), [ready("z1")], offers=[])
    assert (planned.add, planned.release) == ((), ())


def test_only_falling_short_of_what_was_reached_is_downtime():
    account = Downtime()
    for now, count, wanted in [(0, 0, 3), (100, 3, 3), (100, 3, 5), (400, 5, 5)]:
        account = downtime.note(account, count, wanted, 0.99, now)
        assert not account.is_short
    assert downtime.note(account, 5, 5, 0.99, 9999) == account
    before_s = downtime.owed_s(account, 0.99, 400)
    account = downtime.note(downtime.note(account, 4, 5, 0.99, 400), 5, 5, 0.99, 500)
    assert downtime.owed_s(account, 0.99, 500) - before_s == pytest.approx(100, abs=1)
    assert downtime.owed_s(account, 0.99, 1e9) == pytest.approx(-864)
