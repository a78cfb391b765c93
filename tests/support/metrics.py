"""Reads a server's HTTP port."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def fetch(address, path, tls=None):
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)]
    with urllib.request.build_opener(*handlers).open(
        f"{'https' if tls else 'http'}://{address}{path}"
    ) as response:
        return response.read().decode()


def scrape(address):
    """Each sample by its name, followed by its labels' values in order of label."""
    families = text_string_to_metric_families(fetch(address, "/metrics"))
    return {
        " ".join([sample.name, *(value for _, value in sorted(sample.labels.items()))]): sample.value
        for family in families
        for sample in family.samples
    }
