"""The choice of a replica, without Ray."""

import json
from collections import Counter

import msgspec
import pytest

from tailrace.errors import ConfigError
from tailrace.replicas.options import ReplicasArgs
from tailrace.replicas.router import PrefixMap, hash_prefixes


def prefix_hashes(**fields):
    return hash_prefixes(msgspec.json.decode(json.dumps(fields), type=dict[str, msgspec.Raw]))


def chat(*texts, **fields):
    return prefix_hashes(messages=[{"role": "user", "content": text} for text in texts], **fields)


def test_a_later_turn_begins_with_the_earlier_ones_marks():
    first, later = chat("a" * 1000, temperature=0), chat("a" * 1000, "b" * 500, temperature=1)
    assert len(later) > len(first) > 0 and later[: len(first)] == first
    assert len(prefix_hashes(prompt="a" * 16_000_000)) < 120


@pytest.mark.parametrize("fields", [{"model": "other"}, {"cache_salt": "s"}, {"tools": [{"name": "f"}]}])
def test_what_has_a_cache_of_its_own_shares_no_mark(fields):
    assert not set(chat("a" * 1000)) & set(chat("a" * 1000, **fields))


def test_the_longest_prefix_wins_until_its_replica_is_much_busier():
    prefixes = PrefixMap()
    prefixes.record(chat("a" * 500), "short")
    prefixes.record(chat("a" * 500, "b" * 500), "long")
    request = chat("a" * 500, "b" * 500, "c")
    assert prefixes.choose(request, {"idle": 0, "short": 0, "long": 2}) == "long"
    assert prefixes.choose(request, {"idle": 0, "short": 1, "long": 3}) == "short"
    assert prefixes.choose(request, {"idle": 0, "short": 3, "long": 3}) == "idle"
    assert prefixes.choose(request, {"idle": 40, "short": 40, "long": 50}) == "long"


def test_one_system_prompt_spreads_over_all_replicas():
    prefixes, loads = PrefixMap(), Counter(dict.fromkeys("abcd", 0))
    for index in range(40):
        request = chat("system " * 200, str(index) * 200)
        prefixes.record(request, replica := prefixes.choose(request, loads))
        loads[replica] += 1
    assert set(loads.values()) == {10}


def test_the_oldest_prefix_is_forgotten():
    old, new = chat("a" * 500), chat("b" * 500)
    prefixes = PrefixMap(size=len(new))
    prefixes.record(old, "busier")
    prefixes.record(new, "busier")
    assert [prefixes.choose(each, {"idle": 0, "busier": 1}) for each in (old, new)] == ["idle", "busier"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"grpc_port": 0}, "grpc_port is for tailrace serve"),
        ({"allow_model_management": True}, "allow_model_management is for tailrace serve"),
        ({"num_replicas": 2, "autoscaling_config": {}}, "either num_replicas or autoscaling_config"),
        ({"autoscaling_config": {"min_replicas": 3}}, "less than min_replicas"),
        ({"autoscaling_config": {"min_replicas": 0}}, "min_replicas"),
        ({"autoscaling_config": {"max_replica": 3}}, "max_replica"),
    ],
)
def test_options_that_cannot_be_honoured(options, words):
    with pytest.raises(ConfigError, match=words):
        ReplicasArgs.parse({"model": "m"} | options)
