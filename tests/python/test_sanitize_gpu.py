"""tools/sanitize_gpu.py must lose no test and no report."""

import pytest
from sanitize_gpu import NEED_GRAPHS, batches, findings

LIBRARY_RACE = """Error: Race reported between Read access at cudnn_generated_sdpa+0x2e0
    and Write access at cudnn_generated_sdpa+0x3c40 [8 hazards]"""
SUMMARY = "RACECHECK SUMMARY: 2 hazards displayed (2 errors, 0 warnings)"


def log(*reports):
    text = "COMPUTE-SANITIZER\n" + "\n\n".join(reports)
    return "".join(f"========= {line}\n" for line in text.splitlines())


def test_races_in_libraries_are_not_findings():
    assert findings(log(LIBRARY_RACE, SUMMARY)) == []
    assert findings(log("Target application returned an error\nERROR SUMMARY: 0 errors")) == []


@pytest.mark.parametrize(
    "report",
    [
        LIBRARY_RACE.replace("cudnn_generated_sdpa", "kiln_reduce_1f"),
        "Invalid __global__ read of size 4 bytes\n    at kiln_pointwise_2c+0x70",
        "Internal Sanitizer Error: Detected a failure to track a kernel launch.",
    ],
    ids=["race", "access", "internal"],
)
def test_every_other_report_is_a_finding(report):
    assert findings(log(report, LIBRARY_RACE, report, SUMMARY)) == [report, report]


@pytest.mark.parametrize("text", ["", log(LIBRARY_RACE)], ids=["empty", "cut short"])
def test_a_log_without_a_summary_is_not_clean(text):
    assert findings(text) == ["The sanitizer did not finish."]


def test_a_process_may_leave_the_gpu_alone_but_not_crash():
    unused = "Target application terminated before first instrumented API call"
    crash = "Error: process didn't terminate successfully"
    assert findings(log(unused)) == []
    assert findings(log(f"{crash}\n{unused}")) == [crash]


def test_each_test_is_in_one_batch_of_its_own_kind():
    names = ["test_plain", "test_routed_loss", "test_sixteen_threads"]
    tests = [f"tests/{file}.py::{name}[{k}]" for file in "ab" for name in names for k in range(11)]
    made = batches(tests)
    assert sorted(test for batch in made for test in batch) == sorted(tests)
    for batch in made:
        assert len({bool(NEED_GRAPHS.search(test)) for test in batch}) == 1
        assert len(batch) == 1 or "sixteen_threads" not in "".join(batch)
