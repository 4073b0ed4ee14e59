"""The cores are those of the allocation, whatever the machine has and whatever OMP_NUM_THREADS says."""

import os
import threading

import pytest

from shardmill import ShardmillError
from shardmill.runtime.caching import cached_property
from shardmill.runtime.cores import cgroup_quotas, cores
from shardmill.runtime.threads import parallel_map
from tests.support.projects import write


def test_the_affinity_counts_and_omp_num_threads_does_not(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(("given", "processes", "expected"), [(6, 1, 6), (64, 1, 16), (64, 8, 8), (2, 8, 1)])
def test_the_variable_overrules_and_processes_share_it(monkeypatch, given, processes, expected):
    monkeypatch.setenv("SHARDMILL_CORES", str(given))
    assert cores(processes) == expected


@pytest.mark.parametrize("given", ["0", "many", "1.5", "-1"])
def test_a_variable_that_is_no_count_is_refused(monkeypatch, given):
    monkeypatch.setenv("SHARDMILL_CORES", given)
    with pytest.raises(ShardmillError, match="SHARDMILL_CORES is a number of cores"):
        cores()


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "250000 100000"}, [3]),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, [4]),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
        (  # a container sees its own group as the root
            "2:memory:/docker/1\n1:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [1],
        ),
    ],
)
def test_a_control_group_limits_the_cores(tmp_path, groups, files, expected):
    write(tmp_path / "proc/self/cgroup", groups + "\n")
    for name, text in files.items():
        write(tmp_path / "sys/fs/cgroup" / name, text + "\n")
    assert cgroup_quotas(tmp_path) == expected


def test_two_objects_work_out_a_cached_property_at_the_same_time_and_once():
    both_have_begun = threading.Barrier(2, timeout=10)

    class Thing:
        @cached_property
        def place(self):
            return both_have_begun.wait()

    things = [Thing(), Thing()]
    assert sorted(parallel_map(lambda thing: thing.place, things)) == [0, 1]
    assert sorted(thing.place for thing in things) == [0, 1]
