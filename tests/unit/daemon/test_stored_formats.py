"""What any release has stored opens whole. A sample is never edited: a new version gets a new folder."""

import json
import os

import pytest

from runtimehook.host.cgroup.marks import Marks
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue
from runtimehook.model.records import (
    AncestorRecord,
    DaemonRecord,
    Holding,
    IsolationRecord,
    Mark,
    PodRecord,
    Stamp,
    decode,
    encode,
)
from runtimehook.policy.config import Config
from runtimehook.policy.vocabulary import TERMS
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.durable import LastGood, NodeFile, RulesFile
from runtimehook.store.records import RecordStore
from tests.support import PROJECT

V1 = PROJECT / "tests/samples/v1"
# These are of version 1 too, with the fields that came with devices and with cpusets on the pods' cgroups.
LATER = V1.with_name("v1-devices")
MARKS = V1.with_name("marks-v1")
# These have the report of a pod's resize, as 0.1.0 stored it and as it is stored now.
RESIZED = V1.with_name("v1-resized")
SAMPLES = sorted(path for folder in (V1, LATER, MARKS, RESIZED) for path in folder.rglob("*.json"))
KINDS = {V1.name: Stamp, LATER.name: Stamp, MARKS.name: Mark} | {
    kind.FOLDER: kind for kind in (PodRecord, AncestorRecord, DaemonRecord, IsolationRecord, Mark)
}


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: str(path.relative_to(V1.parent))[:28])
def test_a_stored_sample_loses_nothing(sample):
    opened = decode(sample.read_bytes(), KINDS[sample.parent.name])
    assert json.loads(encode(opened)) == json.loads(sample.read_bytes())


def test_a_state_folder_opens_whole():
    saved = RecordStore(V1).load()
    assert saved.damaged == []
    assert saved.daemon.frontend == "proxy"
    assert len(saved.ancestors) == 2
    assert {str(record.containers[0].grant) for record in saved.pods.values() if record.repaired} == {"4-5"}
    (redis,) = (record.containers[0] for record in saved.pods.values() if record.pod.name == "redis")
    assert (str(redis.sent.cpuset), redis.container.resources.cpu_quota) == ("2-3", 100000)


def test_a_mark_opens_whole_as_an_attribute_and_as_a_record(tmp_path):
    marks, store = Marks(str(tmp_path)), RecordStore(MARKS)
    os.setxattr(tmp_path, "user.runtimehook.own", (MARKS / "attribute.json").read_bytes())
    marks.use_records(store.load().marks, store.save_mark)
    assert marks.get("") == {
        "cpuset": Holding((CpuSet(), CpuSet.parse("0-1,4-7")), CpuSet()),
        "memoryMin": Holding((2**27,), 2**20),
    }
    assert marks.get("/kubepods/pod1", "c" * 64) == {
        "cpuQuota": Holding((200000,)),
        "cpuBurst": Holding((50000,), 7000),
    }


def test_a_config_opens_whole():
    config = ConfigFile(V1 / "config.yaml").load()
    assert (set(config.rules[0].asks), config.rules[1].ignore) == (set(list(TERMS)[:8]), True)
    assert str(config.limits.reserved_cpus) == "0-1"
    assert config.limits.min_shared_cpus == 2
    assert len(config.allowances) == 2
    assert (config.koordinator, config.limits.repair_cgroup_parent, config.rules[2].priority) == (True, True, 100)
    assert list(config.limits.pools) == ["batch"]


def test_a_last_good_config_opens_whole_and_is_written_as_it_was(tmp_path):
    sample, config = LastGood(V1.with_name("last-good-v1")), (V1 / "config.yaml").read_bytes()
    LastGood(tmp_path).save(config)
    assert (sample.load(), LastGood(tmp_path).path.read_bytes()) == (config, sample.path.read_bytes())


def test_a_node_record_opens_whole_and_is_written_as_it_was(tmp_path):
    sample = NodeFile(V1.with_name("node-v1"))
    NodeFile(tmp_path).save(record := sample.load())
    assert (record.labels, NodeFile(tmp_path).path.read_bytes()) == ({"role": "db"}, sample.path.read_bytes())


def test_the_last_good_rules_open_whole_and_are_written_as_they_were(tmp_path):
    sample = RulesFile(V1.with_name("rules-v1"))
    RulesFile(tmp_path).save(sample.load())
    assert RulesFile(tmp_path).path.read_bytes() == sample.path.read_bytes()
    [rule] = sample.added_to(Config(), {}).rules
    assert (rule.name, rule.cpus, rule.require, str(rule.match.labels["app"])) == ("db", "exclusive", {"cpuset"}, "db")


def test_a_later_version_is_not_misread():
    with pytest.raises(InvalidValue, match="version"):
        decode('{"version":2,"original":{},"values":{}}', Stamp)
