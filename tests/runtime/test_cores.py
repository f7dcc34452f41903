import pytest

from mnnjax.runtime import cores

V1_GROUP = "3:cpu,cpuacct:/docker/abc"
V1_PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "9900000 100000"}, 16),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        (V1_GROUP, V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        (V1_GROUP, V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_core_count_respects_cgroup_quota(membership, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setattr(cores, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cores, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_read_cgroup_quotas", cores._read_cgroup_quotas.__wrapped__)
    assert cores.get_core_count() == expected
