"""The lower bound's programs for random profiles, solved again by HiGHS. `--seeds N-M` tries others."""

import json
import subprocess

import numpy as np
import pytest


def plan(build, *arguments):
    """The programs that the planner solves, and its notes."""
    command = [build / "tests/planner/print_programs", *map(str, arguments)]
    lines = [*map(json.loads, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines())]
    return [line for line in lines if "rows" in line], [line["note"] for line in lines if "note" in line]


def optimum(program, within_maxima):
    import highspy

    costs, maxima, starts = np.array(program["columns"]).T
    rows, values = np.array(program["entries"]).T
    highs = highspy.Highs()
    highs.silent()
    highs.addRows(len(program["rows"]), program["rows"], program["rows"], 0, [], [], [])
    upper = maxima if within_maxima else np.full_like(maxima, np.inf)
    matrix = (len(values), starts.astype(np.int32), rows.astype(np.int32), values)
    highs.addCols(len(costs), costs, np.zeros_like(costs), upper, *matrix)
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal, f"seed {program['seed']}"
    return highs.getObjectiveValue()


def test_the_bound_is_the_optimum_and_the_column_maxima_keep_it(build, pytestconfig):
    first, _, last = (pytestconfig.getoption("seeds") or "0-5").partition("-")
    count = int(last or first) - int(first) + 1
    programs, notes = plan(build, first, count)
    assert len(programs) >= count and not notes
    for program in programs:
        best, seed = optimum(program, within_maxima=False), f"seed {program['seed']}"
        rounding = 1e-6 * (1 + best)
        assert optimum(program, within_maxima=True) == pytest.approx(best, abs=rounding), seed
        assert best - program["tolerance"] - 10 * rounding <= program["bound"] <= best + rounding, seed


@pytest.mark.parametrize("tolerance", [30, 1e9])
def test_a_solve_that_stops_early_is_reported_and_still_a_bound(build, tolerance):
    programs, notes = plan(build, 1, 1, tolerance)
    assert len(notes) == 2 and all("did not converge" in note for note in notes)
    assert all(program["bound"] < optimum(program, within_maxima=False) for program in programs)
