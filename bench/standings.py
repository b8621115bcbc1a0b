"""Turns the runs of compare.py into tables for each workload, and judges the targets."""

import statistics
from collections.abc import Callable, Iterator, Sequence

import runs
from runs import Figures, Verdict

GIB = 1 << 30
KINDS = ("plain", "peer", "offplan")
CPU_SLOWDOWNS = {"50%": 1.1, "35%": 1.5}
STEP_EXCESS, LINK_SHARE, LEAD_AT_16_GIB = 0.1, 0.9, 1.5
LEAD_TOKENS = 4096


def is_skipped(entry: Figures) -> bool:
    return entry.get("fault", "").startswith("skipped")


def combine(results: list[Figures]) -> Figures:
    """One contender's rounds: the median of their step times, and the highest of their peaks."""
    entry = {key: results[0][key] for key in ("name", "kind", "setting", "host_update")}
    if faults := [result["fault"] for result in results if "fault" in result]:
        return entry | {"fault": faults[0]}
    rounds = [result["figures"] for result in results]
    largest = ("peak_bytes", "needed_bytes", "host_peak_bytes", "tokens")
    entry |= {key: max(figures[key] for figures in rounds) for key in largest}
    entry |= {"rounds_s": [figures["step_s"] for figures in rounds], "loss": rounds[0]["losses"][-1]}
    entry |= {"step_s": statistics.median(entry["rounds_s"])}
    entry["outcomes"] = sorted({f"{figures.get('weights')} {figures['losses']}" for figures in rounds})
    if entry["kind"] == "offplan":
        entry |= {key: rounds[0]["plan"][key] for key in ("limit_bytes", "predicted_step_s", "lower_bound_s")}
        entry |= {"disk_bytes": rounds[0]["stats"]["disk_bytes"]}
        entry |= {"compute_s": rounds[0]["plan"].get("compute_s"), "link_s": rounds[0]["link_s"]}
        entry["machine_limit_s"] = None if entry["compute_s"] is None else max(entry["compute_s"], entry["link_s"])
        entry |= {"link_shares": [share for figures in rounds for share in figures["link_shares"]]}
    return entry


def by_workload(results: list[Figures]) -> dict[str, list[Figures]]:
    groups = {}
    for result in sorted(results, key=lambda result: (result["workload"], KINDS.index(result["kind"]), result["name"])):
        groups.setdefault(result["workload"], {}).setdefault(result["name"], []).append(result)
    return {workload: [*map(combine, named.values())] for workload, named in groups.items()}


def measured(entries: list[Figures], kind: str) -> list[Figures]:
    return [entry for entry in entries if entry["kind"] == kind and "fault" not in entry]


def row(entry: Figures, plain: Figures | None) -> list[str]:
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


def limit_row(entry: Figures) -> list[str]:
    step, link, limit_s = f"{entry['step_s']:.3f} s", f"{entry['link_s']:.3f} s", entry["machine_limit_s"]
    if not limit_s:
        return [entry["name"], step, "not given", link, "", ""]
    limit = f"{limit_s:.3f} s ({'link' if entry['link_s'] > entry['compute_s'] else 'compute'})"
    return [entry["name"], step, f"{entry['compute_s']:.3f} s", link, limit, f"{entry['step_s'] / limit_s:.2f}"]


def tables(entries: list[Figures]) -> Iterator[str]:
    """All contenders, and then offplan's steps against the machine's limit."""
    header = ["Contender", "Peak", "Host memory", "Disk", "Tokens a step", "Step", "Times plain", "Results"]
    plain = next(iter(measured(entries, "plain")), None)
    yield runs.table(header, [row(entry, plain) for entry in entries])
    if ours := measured(entries, "offplan"):
        header = ["Contender", "Step", "Compute", "Link", "Machine's limit", "Times the limit"]
        yield runs.table(header, [*map(limit_row, ours)])


def run_at(entries: list[Figures], setting: str, host_update: bool = False) -> Figures | None:
    wanted = ("offplan", setting, host_update)
    return next((each for each in entries if (each["kind"], each["setting"], each["host_update"]) == wanted), None)


def counts(run: Figures | None) -> bool:
    return run is not None and "fault" not in run and run["peak_bytes"] <= run["limit_bytes"]


def without_a_run(target: str, run: Figures | None) -> Verdict:
    """A run that failed or went over its limit misses a target. One that has not been made yet does not."""
    if run is None or is_skipped(run):
        return runs.verdict(target, None, "the default plan has not run at that limit")
    return runs.verdict(target, False, f"the default plan {'failed' if 'fault' in run else 'went over the limit'}")


def lead_over(
    target: str, entries: list[Figures], setting: str, peer: Figures, suffices: Callable[[float], bool]
) -> Verdict:
    """Only the default plan, which is bit-identical, can meet a target. The evidence adds --host-update's lead."""
    ours, on_host = run_at(entries, setting), run_at(entries, setting, host_update=True)
    if counts(ours):
        lead = peer["step_s"] / ours["step_s"]
        verdict = runs.verdict(target, suffices(lead), f"{lead:.2f} times as fast as {peer['name']}")
    else:
        verdict = without_a_run(target, ours)
    if counts(on_host):
        lead = peer["step_s"] / on_host["step_s"]
        alone = suffices(lead) and verdict["status"] == "missed"
        verdict["evidence"] += f"; {'ONLY --host-update MEETS IT' if alone else 'with --host-update'}: {lead:.2f} times"
    return verdict


def absent_peers(entries: list[Figures], peers: Sequence[str]) -> list[str]:
    """Those of which nothing is known. One that ran out of the device's memory is known not to fit."""
    faults = {entry["name"]: entry.get("fault") for entry in entries if entry["kind"] == "peer"}
    known = {name for name, fault in faults.items() if fault is None or "OutOfMemoryError" in fault}
    return [name for name in peers if name not in known]


def against_peers(workload: str, entries: list[Figures], peers: Sequence[str]) -> list[Verdict]:
    """A verdict for each peer that has run, and one for all of them together."""
    verdicts = {}
    for peer in measured(entries, "peer"):
        target = f"{workload}: faster than {peer['name']} at its own peak"
        verdicts[peer["name"]] = lead_over(target, entries, peer["name"], peer, lambda lead: lead > 1)
    met, missed, open_ = (
        [name for name, each in verdicts.items() if each["status"] == status]
        for status in ("met", "missed", "not measured")
    )
    open_ += absent_peers(entries, peers)
    lists = (("missed against", missed), ("no figures against", open_))
    evidence = [f"met against {len(met)}", *(f"{words} {', '.join(names)}" for words, names in lists if names)]
    outcome = False if missed else True if met and not open_ else None
    target = f"{workload}: faster than every peer at its own peak"
    return [*verdicts.values(), runs.verdict(target, outcome, "; ".join(evidence))]


def slowdown_on_cpu(entries: list[Figures], limit: str) -> Verdict:
    target = f"gpt: at {limit} of the plain peak, at most {CPU_SLOWDOWNS[limit]} times the plain step"
    ours, plain = run_at(entries, limit), measured(entries, "plain")
    if not counts(ours):
        return without_a_run(target, ours)
    if not plain:
        return runs.verdict(target, None, "the plain run has no figures")
    ratio = ours["step_s"] / plain[0]["step_s"]
    evidence = f"{ratio:.2f} times, and {ours['step_s'] / ours['predicted_step_s'] - 1:+.1%} against the prediction"
    return runs.verdict(target, ratio <= CPU_SLOWDOWNS[limit], evidence)


def exactness(workload: str, entries: list[Figures]) -> Verdict:
    ours, plain = measured(entries, "offplan"), measured(entries, "plain")
    same = sum(entry["outcomes"] == first["outcomes"] for entry in ours for first in plain)
    met = same == len(ours) if ours and plain else None
    return runs.verdict(f"{workload}: offplan's results are the plain run's", met, f"in {same} of {len(ours)}")


def lead_at_16_gib(entries: list[Figures], peers: Sequence[str]) -> Verdict:
    """A peer that has not run could be the best, so the target can be missed without it, but not met."""
    target = f"llama-3b at {LEAD_TOKENS} tokens: {LEAD_AT_16_GIB} times as fast as the best peer that fits in 16 GiB"
    if any(entry.get("tokens", LEAD_TOKENS) != LEAD_TOKENS for entry in entries):
        return runs.verdict(target, None, "some runs have another number of tokens")
    ours = run_at(entries, "16GiB")
    fitting = [peer for peer in measured(entries, "peer") if peer["needed_bytes"] <= 16 * GIB]
    if not fitting:
        return runs.verdict(target, None, "no peer that has run fits") if counts(ours) else without_a_run(target, ours)
    best = min(fitting, key=lambda peer: peer["step_s"])
    verdict = lead_over(target, entries, "16GiB", best, LEAD_AT_16_GIB.__le__)
    if absent := absent_peers(entries, peers):
        met = False if verdict["status"] == "missed" else None
        return runs.verdict(target, met, f"{verdict['evidence']}; no figures for {', '.join(absent)}")
    return verdict


def worst_of(target: str, values: list[tuple[float, str]], pick: Callable, holds: Callable[[float], bool]) -> Verdict:
    """`values` has pairs of a share and the name of its run."""
    if not values:
        return runs.verdict(target, None, "no such run")
    share, name = pick(values)
    return runs.verdict(target, holds(share), f"{share:.0%} at worst, in {name}")


def judge(device: str, workloads: dict[str, list[Figures]], peers: Sequence[str]) -> list[Verdict]:
    """`peers` are those that it takes to speak of every peer, or of the best."""
    verdicts = [each for workload, entries in workloads.items() for each in against_peers(workload, entries, peers)]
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
        lead_at_16_gib(workloads.get("llama-3b", []), peers),
        worst_of(f"transfers reach {LINK_SHARE:.0%} of the calibrated link", shares, min, LINK_SHARE.__le__),
        worst_of(f"the step is at most {STEP_EXCESS:.0%} over its prediction", errors, max, STEP_EXCESS.__ge__),
        worst_of(f"the prediction is within {STEP_EXCESS:.0%} of the lower bound", excesses, max, STEP_EXCESS.__ge__),
    ]
