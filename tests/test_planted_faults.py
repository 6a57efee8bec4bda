from planted import FAULTS, HEALTHY, assert_found, assert_not_found, each


@each(FAULTS)
def test_fault_is_the_first_finding_on_its_line(shell, job):
    assert_found(shell.python(job), job)


@each(FAULTS)
def test_fixed_twin_does_not_get_the_finding(shell, job):
    assert_not_found(shell.python(job, "--fixed"), job)


@each(HEALTHY)
def test_healthy_job_gets_no_finding(shell, job):
    outcome = shell.python(job)
    assert outcome.report["verdict"] == "healthy", outcome.stderr
