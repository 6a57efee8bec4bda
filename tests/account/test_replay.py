import pytest
from traces import Trace, rules

from whyidle import api, readers
from whyidle.account import accounts_of
from whyidle.account.replay import Replay
from whyidle.model.cause import Cause


def replay_of(account):
    return Replay(account.process.timeline, account.profile.work, account.profile.host_track)


def gain(trace, removal):
    replay = replay_of(accounts_of(trace.recording())[0])
    return replay.run({}).span_ns / replay.run(removal).span_ns


def test_a_sync_that_merely_waits_gains_nothing():
    trace = Trace().steps(lambda trace: (trace.launch(5000), trace.sync()), 20)
    assert gain(trace, {Cause.SYNC: 1}) == pytest.approx(1, abs=0.003)
    assert "host-sync" not in rules(trace.report())


def test_a_sync_that_drains_the_queue_gains_the_host_work_behind_it():
    trace = Trace().steps(lambda trace: (trace.launch(5000), trace.sync(), trace.python(2000)), 20)
    expected = (20 * 5000 + 19 * 2010) / (20 * 5000)
    assert gain(trace, {Cause.SYNC: 1}) == pytest.approx(expected, rel=0.002)
    assert trace.report().findings[0].at_most == pytest.approx(expected, abs=0.01)


def test_without_the_sync_the_host_may_be_the_next_limit():
    trace = Trace().steps(lambda trace: (trace.launch(3000), trace.sync(), trace.fetch(4000)), 20)
    assert gain(trace, {Cause.SYNC: 1}) == pytest.approx(
        (19 * 7010 + 3000) / (19 * 4010 + 3000), rel=0.002
    )
    assert gain(trace, {Cause.INPUT: 1}) == pytest.approx(
        (19 * 7010 + 3000) / (19 * 3010 + 3000), rel=0.002
    )


def test_host_time_behind_a_busy_gpu_gains_nothing():
    trace = Trace().steps(lambda trace: (trace.fetch(2000), trace.launch(5000)), 20)
    assert gain(trace, {Cause.INPUT: 1, Cause.DISPATCH: 1}) == pytest.approx(1)


def test_a_kernel_still_waits_for_the_other_stream():
    trace = Trace()
    for _ in range(10):
        trace.fetch(1000)
        trace.launch(2000, "Memcpy HtoD")
        trace.events[-1]["tid"] = 8
        trace.launch(500)
        trace.sync()
    assert gain(trace, {Cause.INPUT: 1}) == pytest.approx(
        (10 * 2500 + 9 * 1010) / (10 * 2500 + 9 * 10), rel=0.01
    )


def test_the_ceiling_of_all_findings():
    def step(trace):
        trace.fetch(1500)
        for _ in range(100):
            trace.launch(10, dispatch=30, latency=5)

    report = Trace().steps(step, 12).report()
    assert set(rules(report)) == {"slow-input", "launch-bound"}
    assert all(
        1 < each.predicted[0] < each.predicted[1] == each.at_most for each in report.findings
    )
    assert max(each.at_most for each in report.findings) < report.ceiling.at_most < 6
    assert 0.85 < report.ceiling.busy_at_most < 1


@pytest.mark.slow
def test_corpus_traces_replay_to_their_recorded_span(corpus):
    paths = [*corpus.glob("kineto/**/*.gz"), *corpus.glob("nsys/*"), *corpus.glob("xplane/*")]
    replayed = 0
    for path in paths:
        for account in accounts_of(readers.read_file(path)) if "invalid" not in path.name else ():
            if account.profile.work is not None and (account.profile.work.launch >= 0).any():
                recorded_ns = account.profile.work.end_ns.max() - account.profile.work.start_ns[0]
                assert replay_of(account).run({}).span_ns == pytest.approx(recorded_ns, rel=0.03)
                replayed += 1
    assert replayed > 40


@pytest.mark.parametrize(
    ("name", "measured"),
    [("resnet50_2021-01/workers0", 1.18), ("resnet50_v100_2021-06/workers0_span1", 1.25)],
)
def test_the_ceiling_holds_the_gain_that_workers_gave(corpus, name, measured):
    report = api.explain([corpus / f"kineto/{name}.pt.trace.json.gz"])
    (finding,) = [each for each in report.findings if each.rule == "slow-input"]
    assert measured <= finding.at_most <= 1.25 * measured
