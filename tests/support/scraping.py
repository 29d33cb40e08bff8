"""Reads from HTTP servers on this machine's loopback."""

import contextlib
import http.client

from prometheus_client.parser import text_string_to_metric_families


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("GET", path)
        response = client.getresponse()
        return response.status, response.read().decode()


def scrape(port):
    """Values by `name{label=value,...}`, without the prefix that every name has."""
    found = {}
    for family in text_string_to_metric_families(get(port, "/metrics")[1]):
        for sample in family.samples:
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            found[f"{sample.name.removeprefix('ddpwatch_')}{{{labels}}}"] = sample.value
    return found
