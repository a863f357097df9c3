"""Generated results."""

import json

import numpy as np
import pandas as pd


def copy_result(totals, iterations=10):
    """A file in the copy format, with a thread for each total."""
    threads = []
    for total in totals:
        each = total / iterations
        lists = {"combined": each, "submission": each / 4, "completion": each * 3 / 4}
        time = {"total": total, **{name: [value] * iterations for name, value in lists.items()}}
        threads.append({"task": {"iterations": iterations}, "report": {"time": time}})
    return json.dumps({"count": len(totals), "list": threads})


def copy_folder(folder, rates, suffix="1gib-4e"):
    """A file for each rate in GiB/s that is not NaN, as if the elements were of 1 GiB."""
    folder.mkdir(parents=True, exist_ok=True)
    for source, destination in np.argwhere(np.isfinite(rates)):
        total = 8e10 / rates[source, destination]
        path = folder / f"copy-n{source}ton{destination}-{suffix}.json"
        path.write_text(copy_result([total * 0.8, total * 1.2]))
    return folder


def noisy_rates(nodes, seed=0, noise=0.03, slow_node=None):
    rates = 20 * np.exp(np.random.default_rng(seed).normal(0, noise, (nodes, nodes)))
    if slow_node is not None:
        rates[slow_node, :] *= 0.7
        rates[:, slow_node] *= 0.7
    np.fill_diagonal(rates, np.nan)
    return rates


def links(rates, unit="GB/s", **columns):
    """A table of the links among nodes elm0, elm1 and so on."""
    sources, destinations = np.nonzero(np.isfinite(rates))
    ends = {"source": [f"elm{n}" for n in sources], "destination": [f"elm{n}" for n in destinations]}
    metric = "bandwidth" if unit.endswith("/s") else "latency"
    values = rates[sources, destinations]
    return pd.DataFrame(
        {"benchmark": "copy", "metric": metric, "unit": unit, **ends, "value": values, **columns}
    )
