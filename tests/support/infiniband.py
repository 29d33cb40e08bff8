"""A constructed /sys/class/infiniband."""

IDLE = dict.fromkeys(("port_xmit_data", "link_downed", "local_link_integrity_errors"), 0)


class Fabric:
    def __init__(self, folder):
        self.folder = folder
        self._values = {}

    def set(self, device, **values):
        known = self._values.setdefault(device, {"state": "4: ACTIVE", **IDLE})
        known.update(values)
        port = self.folder / device / "ports/1"
        (port / "counters").mkdir(parents=True, exist_ok=True)
        for name, value in known.items():
            (port / "draft").write_text(f"{value}\n")
            (port / "draft").replace(port / ("state" if name == "state" else f"counters/{name}"))

    def carry(self, device, size):
        self.set(device, port_xmit_data=self._values[device]["port_xmit_data"] + size // 4)

    @property
    def prefix(self):
        """Runs a command in a mount namespace, where this folder is in sysfs."""
        mount = f"mount -t tmpfs none /sys/class && ln -s {self.folder} /sys/class/infiniband"
        return ["unshare", "-rm", "sh", "-c", f'{mount} && exec "$@"', "sh"]
