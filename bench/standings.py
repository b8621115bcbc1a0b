"""Turns the runs of compare.py into a table for each workload, and judges the targets."""

import statistics

import runs

GIB = 1 << 30
KINDS = ("plain", "peer", "offplan")
CPU_SLOWDOWNS = {"50%": 1.1, "35%": 1.5}
STEP_EXCESS, LINK_SHARE, LEAD_AT_16_GIB = 0.1, 0.9, 1.5


def combine(results):
    """One contender's rounds: the median of their step times, and the highest of their peaks."""
    entry = {key: results[0][key] for key in ("name", "kind", "setting", "host_update")}
    if faults := [result["fault"] for result in results if "fault" in result]:
        return entry | {"fault": faults[0]}
    rounds = [result["figures"] for result in results]
    entry |= {key: max(figures[key] for figures in rounds) for key in ("peak_bytes", "host_peak_bytes", "tokens")}
    entry |= {"rounds_s": [figures["step_s"] for figures in rounds], "loss": rounds[0]["losses"][-1]}
    entry |= {"step_s": statistics.median(entry["rounds_s"])}
    entry["outcomes"] = sorted({f"{figures.get('weights')} {figures['losses']}" for figures in rounds})
    if entry["kind"] == "offplan":
        entry |= {key: rounds[0]["plan"][key] for key in ("limit_bytes", "predicted_step_s", "lower_bound_s")}
        entry |= {"disk_bytes": rounds[0]["stats"]["disk_bytes"]}
        entry |= {"link_shares": [share for figures in rounds for share in figures["link_shares"]]}
    return entry


def by_workload(results):
    groups = {}
    for result in sorted(results, key=lambda result: (result["workload"], KINDS.index(result["kind"]), result["name"])):
        groups.setdefault(result["workload"], {}).setdefault(result["name"], []).append(result)
    return {workload: [*map(combine, named.values())] for workload, named in groups.items()}


def measured(entries, kind):
    return [entry for entry in entries if entry["kind"] == kind and "fault" not in entry]


def row(entry, plain):
    if "fault" in entry:
        return [entry["name"], *[""] * 6, entry["fault"].replace("|", "/")[:160]]
    step = f"{entry['step_s']:.3f} s"
    if len(entry["rounds_s"]) > 1:
        step += f" ({min(entry['rounds_s']):.3f} to {max(entry['rounds_s']):.3f})"
    ratio = notes = ""
    if plain:
        ratio = f"{entry['step_s'] / plain['step_s']:.2f}"
        same = entry["outcomes"] == plain["outcomes"]
        notes = "identical" if same else f"last loss {entry['loss'] / plain['loss'] - 1:+.1e} off"
    if entry["peak_bytes"] > entry.get("limit_bytes", entry["peak_bytes"]):
        notes += "; OVER THE LIMIT"
    sizes = (runs.size_text(entry.get(key, 0)) for key in ("peak_bytes", "host_peak_bytes", "disk_bytes"))
    return [entry["name"], *sizes, str(entry["tokens"]), step, ratio, notes]


def table(entries):
    header = ["Contender", "Peak", "Host memory", "Disk", "Tokens a step", "Step", "Times plain", "Results"]
    plain = next(iter(measured(entries, "plain")), None)
    return runs.table(header, [row(entry, plain) for entry in entries])


def fastest_at(entries, setting):
    """Of offplan's runs that kept to this limit."""
    ours = [entry for entry in measured(entries, "offplan") if entry["setting"] == setting]
    within = [entry for entry in ours if entry["peak_bytes"] <= entry["limit_bytes"]]
    return min(within, key=lambda entry: entry["step_s"], default=None)


def without_a_run(target, entries, setting):
    """A run that failed or went over its limit misses a target. One that has not been made yet does not."""
    faults = [entry.get("fault", "") for entry in entries if entry["kind"] == "offplan" and entry["setting"] == setting]
    tried = any(not fault.startswith("skipped") for fault in faults)
    return runs.verdict(target, False if tried else None, "no run of offplan within that limit")


def against_peers(workload, entries):
    for peer in measured(entries, "peer"):
        target = f"{workload}: faster than {peer['name']} at its own peak"
        if ours := fastest_at(entries, peer["name"]):
            evidence = f"{peer['step_s'] / ours['step_s']:.2f} times as fast, as {ours['name']}"
            yield runs.verdict(target, ours["step_s"] < peer["step_s"], evidence)
        else:
            yield without_a_run(target, entries, peer["name"])


def slowdown_on_cpu(entries, limit):
    target = f"gpt: at {limit} of the plain peak, at most {CPU_SLOWDOWNS[limit]} times the plain step"
    ours, plain = fastest_at(entries, limit), measured(entries, "plain")
    if not ours or not plain:
        return without_a_run(target, entries, limit)
    ratio = ours["step_s"] / plain[0]["step_s"]
    evidence = f"{ratio:.2f} times, and {ours['step_s'] / ours['predicted_step_s'] - 1:+.1%} against the prediction"
    return runs.verdict(target, ratio <= CPU_SLOWDOWNS[limit], evidence)


def exactness(workload, entries):
    ours, plain = measured(entries, "offplan"), measured(entries, "plain")
    same = sum(entry["outcomes"] == first["outcomes"] for entry in ours for first in plain)
    met = same == len(ours) if ours and plain else None
    return runs.verdict(f"{workload}: offplan's results are the plain run's", met, f"in {same} of {len(ours)}")


def lead_at_16_gib(entries):
    target = f"llama-3b: {LEAD_AT_16_GIB} times as fast as the best peer that fits in 16 GiB"
    fitting = [peer for peer in measured(entries, "peer") if peer["peak_bytes"] <= 16 * GIB]
    ours, best = fastest_at(entries, "16GiB"), min(fitting, key=lambda peer: peer["step_s"], default=None)
    if not ours:
        return without_a_run(target, entries, "16GiB")
    if not best:
        return runs.verdict(target, None, "no peer that has run fits")
    lead = best["step_s"] / ours["step_s"]
    return runs.verdict(target, lead >= LEAD_AT_16_GIB, f"{lead:.2f} times {best['name']}, as {ours['name']}")


def worst_of(target, values, pick, holds):
    """`values` has pairs of a share and the name of its run."""
    if not values:
        return runs.verdict(target, None, "no such run")
    share, name = pick(values)
    return runs.verdict(target, holds(share), f"{share:.0%} at worst, in {name}")


def judge(device, workloads):
    verdicts = [each for workload, entries in workloads.items() for each in against_peers(workload, entries)]
    if device == "cpu":
        verdicts += [exactness(workload, entries) for workload, entries in workloads.items()]
        return verdicts + [slowdown_on_cpu(workloads["gpt"], limit) for limit in CPU_SLOWDOWNS if "gpt" in workloads]
    ours = [
        (f"{name}, {each['name']}", each)
        for name, entries in workloads.items()
        for each in measured(entries, "offplan")
    ]
    shares = [(share, name) for name, each in ours for share in each["link_shares"]]
    errors = [(each["step_s"] / each["predicted_step_s"] - 1, name) for name, each in ours]
    excesses = [(each["predicted_step_s"] / each["lower_bound_s"] - 1, name) for name, each in ours]
    return [
        *verdicts,
        lead_at_16_gib(workloads.get("llama-3b", [])),
        worst_of(f"transfers reach {LINK_SHARE:.0%} of the calibrated link", shares, min, LINK_SHARE.__le__),
        worst_of(f"the step is at most {STEP_EXCESS:.0%} over its prediction", errors, max, STEP_EXCESS.__ge__),
        worst_of(f"the prediction is within {STEP_EXCESS:.0%} of the lower bound", excesses, max, STEP_EXCESS.__ge__),
    ]
