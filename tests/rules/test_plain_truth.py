"""Jobs whose line is easy to find, and easy to say something untrue about."""

import pytest
from planted import BY_HAND, JOBS, TINY, WITH_OPTIMIZER
from traces import Trace, explained

from whyidle.readers.feeding import feeding_lines


def first(outcome):
    return outcome.report["findings"][0]


@pytest.mark.parametrize("call", ["subprocess.run(['sleep', '0.03'])", "ask()"])
def test_a_wait_for_another_process_is_no_python_work(shell, call):
    job = f"""
        import os, socket, subprocess, time
        near, far = socket.socketpair()
        if not os.fork():
            near.close()
            while far.recv(1):
                time.sleep(0.03), far.send(b"a")
            os._exit(0)
        def ask():
            near.send(b"q")
            return near.recv(1)
        for _ in range(40):
            {call}
            step()
    """
    outcome = shell.script(BY_HAND, job)
    assert outcome.report["verdict"] == "service-wait" and "python-overhead" not in outcome.rules
    assert "side by side" in first(outcome)["advice"][0]


def test_a_worker_that_gets_no_data_is_told_from_one_that_is_slow(shell):
    job = """
        import time
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                for _ in range(0 if torch.utils.data.get_worker_info().id else 50):
                    time.sleep(0.02)
                    yield x
        for batch in DataLoader(Stream(), None, num_workers=2):
            step()
    """
    finding = first(shell.script(BY_HAND, job))
    assert "gets no data" in finding["message"] and finding["at_most"] == pytest.approx(2, abs=0.1)


def test_recomputation_has_its_own_name_and_line(shell):
    job = """
        from torch.utils.checkpoint import checkpoint
        layers = [nn.Linear(512, 512) for _ in range(6)]
        model, x = nn.Sequential(*layers, nn.LayerNorm(512)), torch.randn(256, 512)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        for _ in range(30):
            y = checkpoint(model, x, use_reentrant=False)
            y.square().mean().backward()
            optimizer.step()
    """
    outcome = shell.script(TINY, job)
    times = {
        each["kind"] or each["name"]: each["ms"] for each in outcome.report["compute"]["modules"]
    }
    assert times["(recomputation)"] > times["LayerNorm"]
    assert "checkpoint(model" in first(outcome)["where"][0]["code"]


def test_computing_outside_any_module_gets_its_line(shell):
    job = """
        points = torch.randn(600, 600)
        for _ in range(30):
            nearest = points @ points
            step()
    """
    (heaviest, *_) = shell.script(BY_HAND, job).report["compute"]["lines"]
    assert heaviest["place"]["code"] == "nearest = points @ points"


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        ("for tensor in kept_tensors:\n                tensor.mul_(0.9).add_(1)", "_foreach_"),
        ("for expert in experts:\n                expert(x)", "grouped"),
    ],
    ids=["tensors", "experts"],
)
def test_a_loop_of_small_operators_is_named_by_what_it_goes_over(shell, loop, said):
    job = f"""
        kept_tensors, experts = torch.zeros(90, 16, 4).unbind(), [nn.Tanh()] * 90
        for _ in range(60):
            {loop}
            step()
    """
    finding = first(shell.script(BY_HAND, job))
    assert finding["rule"] == "launch-bound" and said in finding["advice"][0]
    assert "too small" not in finding["message"]


def test_one_call_is_one_finding_although_only_part_of_it_logs(shell):
    job = """
        import json
        def track():
            text = json.dumps(list(range(3000)), indent=1)
            sum(ord(each) for each in text)
        for _ in range(300):
            step()
            track()
    """
    outcome = shell.script(BY_HAND, job)
    assert outcome.rules[0] == "logging-stall" and "python-overhead" not in outcome.rules
    assert first(outcome)["share"] > 0.6 and not first(outcome)["is_ceiling"]


def test_a_policy_counts_with_the_distribution_that_it_draws_from(shell):
    job = """
        def act(state):
            choices = torch.distributions.Normal(model(state), 1)
            return sum(choices.log_prob(choices.sample()) for _ in range(4))
        for _ in range(30):
            states = []
            for _ in range(48):
                states.append(torch.randn(2, 8))
                with torch.no_grad():
                    act(states[-1])
            step(torch.cat(states))
    """
    assert first(shell.script(WITH_OPTIMIZER, job))["evidence"]["policy_share"] > 0.7


def test_acting_once_a_step_never_becomes_an_evaluation(shell):
    job = """
        import time
        for _ in range(700):
            with torch.no_grad():
                model(torch.randn(1, 8))
            time.sleep(0.003)
            with torch.no_grad():
                model(x)
            step()
    """
    outcome = shell.script(WITH_OPTIMIZER, job)
    assert len(outcome.report["phases"]) == 1 and "evaluation-stall" not in outcome.rules


def test_a_short_evaluation_gets_a_verdict_although_its_job_has_an_optimizer(shell):
    job = """
        with torch.no_grad():
            for _ in range(150):
                model(x)
    """
    outcome = shell.script(WITH_OPTIMIZER, job)
    # Its one line has both kinds of overhead, and either can be the larger.
    assert [each["rule"] for each in outcome.report["findings"]] in (
        ["launch-bound"],
        ["python-overhead"],
    )


@pytest.mark.long
def test_a_job_that_compiles_a_part_still_gets_its_heaviest_line(shell):
    job = """
        points, update = torch.randn(600, 600), torch.compile(lambda: x + 1, backend="eager")
        for _ in range(30):
            nearest = points @ points
            step()
            update()
    """
    compute = shell.script(WITH_OPTIMIZER, job).report["compute"]
    assert compute["lines"][0]["place"]["code"] == "nearest = points @ points"


@pytest.mark.slow
def test_a_recompilation_names_the_guard_that_failed(shell):
    job = """
        torch._dynamo.config.specialize_float = True
        scaled = torch.compile(lambda batch, gain: model(batch) * gain, backend="eager")
        for number in range(42):
            scaled(x, 1.5 + number // 6).mean().backward()
            optimizer.step()
    """
    finding = first(shell.script(WITH_OPTIMIZER, job))
    assert "gain ==" in finding["evidence"]["failed_guard"] and "tensor" in finding["advice"][0]


def test_what_if_follows_from_the_share_of_each_side():
    gains = Trace().steps(lambda t: (t.python(1000), t.launch(3000), t.sync()), 40).report().what_if
    assert gains.gpu_2x == pytest.approx(4 / 2.5, rel=0.03) and gains.cores_2x is None
    assert gains.gpu_unlimited == pytest.approx(4, rel=0.05)
    assert gains.cpu_2x == pytest.approx(4 / 3.5, rel=0.03)


def test_a_faster_gpu_gains_only_until_the_host_that_it_hid_is_the_limit():
    gains = Trace().steps(lambda t: (t.python(2000), t.launch(3000)), 40).report().what_if
    assert (gains.gpu_2x, gains.cpu_2x) == pytest.approx((1.5, 1), rel=0.04)


def test_freeing_large_batches_is_not_taken_for_workers_that_set_the_pace():
    # The simulator ran this job 1.32 times as fast with a device of twice the pace.
    report = explained(JOBS.with_name("fixtures") / "simulated_video_clips.whyidle")
    assert report.what_if.gpu_2x == pytest.approx(1.32, rel=0.15)


def test_acting_is_no_part_of_building_the_batch(tmp_path):
    (job := tmp_path / "job.py").write_text(
        "action = model(state)\nstate = move(action)\nloss = model(state)\n"
    )
    assert feeding_lines(str(job), 3) == {2}
