"""A daemon's Prometheus metrics."""

import tomllib
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import free_port


def with_metrics(root):
    """Configure `root` to serve its metrics on a loopback port."""
    return root.configure(server={"metrics": f"127.0.0.1:{free_port()}"})


def metrics(root):
    """The value of each sample, by its family's type, its name and its labels."""
    address = tomllib.loads((root / "shardfeed.toml").read_text())["server"]["metrics"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=60) as page:
        families = text_string_to_metric_families(page.read().decode())
    return {
        (family.type, sample.name, *sorted(sample.labels.items())): sample.value
        for family in families
        for sample in family.samples
    }
