import pytest

from ddpwatch.model import GpuSample, Xid
from ddpwatch.observe.gpu.kernel_log import KernelLog, pci_address
from ddpwatch.observe.gpu.monitor import GpuHistory
from ddpwatch.observe.gpu.sampler.gpu_sampler import visible

ALL = [0, 1, 2]


@pytest.mark.parametrize(
    ("devices", "names", "order", "indices"),
    [
        (None, "AAA", None, ALL),
        ("2,0", "AAA", None, [0, 2]),
        ("1,-1,2", "AAA", None, [1]),
        ("2", "ABA", None, ALL),
        ("2", "ABA", "PCI_BUS_ID", [2]),
        ("7", "AAA", None, ALL),
        ("GPU-a1", "ABA", None, [1]),
        ("GPU-a", "AAA", None, ALL),
        ("MIG-GPU-a2f/1/0", "AAA", None, [2]),
        ("all", "AAA", None, ALL),
    ],
)
def test_visible(devices, names, order, indices):
    gpus = [
        {"index": i, "name": name, "uuid": f"GPU-a{i}f", "pci": f"0:{i}:0.0", "mig_uuids": []}
        for i, name in enumerate(names)
    ]
    environ = {"CUDA_VISIBLE_DEVICES": devices, "CUDA_DEVICE_ORDER": order}
    chosen = visible(gpus, {name: value for name, value in environ.items() if value})
    assert [gpu["index"] for gpu in chosen] == indices


def test_history_is_bounded_and_keeps_a_brief_peak():
    history = GpuHistory()
    for now in range(7200):
        history.add(now, GpuSample(0, temperature_c=94 if now == 6500 else 70))
    points = history.points(7200)
    ages = [point.age_s for point in points]
    assert len(points) < 220 and 1700 < ages[0] <= 1801
    assert ages == sorted(ages, reverse=True)
    assert [point.age_s for point in points if point.temperature_c == 94] == [700]


def test_kernel_log_gives_only_new_xids(tmp_path):
    path = tmp_path / "kmsg"
    path.write_text("4,1,1,-;NVRM: Xid (PCI:0000:61:00): 48, before we came\n")
    log = KernelLog(str(path))
    with path.open("ab") as file:
        file.write(b"6,2,2,-;eth0: link up \xff\n")
        file.write(b"4,3,3,-;NVRM: Xid (PCI:0000:3b:00): 119, pid='<unknown>', name=<unknown>\n")
    assert log.xids() == [(pci_address("00000000:3B:00.0"), Xid(119))]
    with path.open("ab") as file:
        for severity in (b"Fatal  ", b"Nonfatal"):
            file.write(b"4,4,4,-;NVRM: Xid (PCI:0000:3b:00): 145, RLW_RXPIPE %b XC0\n" % severity)
    assert [xid.fatal for _, xid in log.xids()] == [True, False]
    assert log.xids() == []
    log.close()


def test_a_closed_kernel_log_is_silent(tmp_path):
    assert KernelLog(str(tmp_path / "absent")).xids() == []
