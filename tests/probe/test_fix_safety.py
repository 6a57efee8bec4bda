"""A fix changes no more than its risk level says, and gives up where it cannot cope."""

import sys

import pytest
from planted import REPLICAS, TINY, WITH_OPTIMIZER

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def gave_up(outcome):
    """The notes, by fix."""
    notes = [note for note in outcome.report["notes"] if "switched itself off" in note]
    return {note.split()[0]: note for note in notes}


def test_fused_optimizers_learn_and_save_as_the_plain_ones(shell):
    job = """
        import torch
        from torch import nn, optim
        for make in (
            lambda weights: optim.SGD(weights, 0.01, momentum=0.9),
            lambda weights: optim.Adam(weights, 0.01, amsgrad=True),
            lambda weights: optim.AdamW(weights, 0.01, foreach=True),
            lambda weights: optim.Adagrad(weights, 0.01),
        ):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64))
            optimizer, scaler = make(model.parameters()), torch.amp.GradScaler("cpu")
            for step in range(12):
                model.requires_grad_(True) if step == 6 else None
                optimizer.zero_grad()
                loss = model(torch.randn(8, 64)).square().mean()
                scaler.scale(loss if step else loss * float("inf")).backward()
                junk = [torch.full((64, 64), 1e6) for _ in range(20)]  # To dirty freed memory.
                del junk
                scaler.step(optimizer)
                scaler.update()
            print(*(each.norm().item() for each in model.parameters()))
            # Lightning asks this before it clips.
            print(int(getattr(optimizer, "_step_supports_amp_scaling", False)))
            print(int(bool(optimizer.state_dict()["param_groups"][0]["fused"])))
        narrow = torch.ones(40, dtype=torch.bfloat16, requires_grad=True)
        narrow.sum().backward()
        optim.SGD([narrow], 0.5).step()
        print(narrow.sum().item())
        table = nn.Embedding(9, 4, sparse=True)
        table(torch.tensor([1])).sum().backward()
        optim.SGD(table.parameters(), 0.1).step()
    """
    applied = shell.applying("fused_optimizer=true", job)
    plain = shell.execute(sys.executable, "job.py")
    assert applied.in_force == {"fused_optimizer=true"}
    expected = pytest.approx([float(each) for each in plain.stdout.split()], rel=1e-4)
    assert [float(each) for each in applied.stdout.split()] == expected


def test_a_compiler_that_fails_leaves_the_job_running(shell):
    broken = """
        import functools, time, torch
        def backend(*_):
            raise OSError("no C++ compiler")
        torch.compile = functools.partial(torch.compile, backend=backend)
    """
    loop = "for _ in range(30): step()\ntime.sleep(3)"
    outcome = shell.applying("compile=true", broken, WITH_OPTIMIZER, loop)
    assert "in step 2: BackendCompilerFailed" in gave_up(outcome)["compile=true"]
    assert "whyidle: compile=true switched itself off" in outcome.stderr
    assert outcome.report["throughput"]["steps"] == 30 and not outcome.in_force


def test_a_torch_without_a_private_name_loses_only_the_features_that_need_it(shell):
    job = """
        import torch, whyidle.probe
        del torch._C._remove_worker_pids
        whyidle.probe.install(os.environ["JOURNAL"])
    """
    loop = """
        for batch in DataLoader(torch.randn(80, 8), 4):
            step(batch)
        print(torch.get_num_threads())
    """
    # The probe is loaded by hand, since it would otherwise meet torch before the name is gone.
    shell.write('fixes = ["workers=1", "threads=2"]', name="whyidle.toml")
    script = shell.write("import os", job, WITH_OPTIMIZER, loop)
    unwatched = 'JOURNAL="$WHYIDLE_JOURNAL" exec env -u WHYIDLE_JOURNAL "$@"'
    outcome = shell.run("sh", "-c", unwatched, "sh", sys.executable, script, flags=["--apply", "."])
    assert (outcome.stdout, outcome.in_force) == ("2\n", {"threads=2"}), outcome.stderr
    assert outcome.report["throughput"]["steps"] == 20
    notes = " ".join(outcome.report["notes"])
    assert "torch has no torch._C._remove_worker_pids" in notes and "does not fit" in notes


def test_fixes_give_up_at_what_they_cannot_handle(shell):
    job = """
        import os
        class Local(TensorDataset):
            owner = os.getpid()
            def __getitem__(self, index):
                assert os.getpid() == self.owner, "this connection belongs to another process"
                return x[index]
        class WithNumPy(nn.Linear):
            def forward(self, batch):
                out = super().forward(batch)
                return out / out.detach().numpy().std()
        model, order = WithNumPy(8, 8), []
        for _ in range(2):
            for batch in DataLoader(Local(x), 4, True, drop_last=True):
                model(batch).square().mean().backward()
                model.bias.data -= model.bias.grad
                order.append(batch.sum().item())
        print(order, model.bias.tolist())
    """
    fixes = "workers=1 autocast=bf16 batch_size=64"
    outcome = shell.applying(fixes, TINY, job)
    assert gave_up(outcome).keys() == set(fixes.split()), outcome.report["notes"]
    assert outcome.stdout == shell.execute(sys.executable, "job.py").stdout


def test_workers_leave_an_untested_stream_alone_and_the_jobs_own_error_is_its_own(shell):
    job = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(x)
        for count, batch in enumerate(DataLoader(Stream(), 2), 1):
            model(batch).square().mean().backward()
            model[2].bias.data -= 1
        try:
            model(torch.ones(3))
        except RuntimeError as error:
            print(count, error.__context__)
    """
    outcome = shell.applying("workers=2 autocast=bf16", TINY, job)
    assert outcome.stdout == "8 None\n"
    assert gave_up(outcome).keys() == {"workers=2"} and outcome.in_force == {"autocast=bf16"}


def test_an_unused_iterator_costs_no_batch_and_a_gradient_penalty_is_not_compiled(shell):
    job = """
        loader = DataLoader(x, 4)
        iter(loader)
        for count, batch in enumerate(loader, 1):
            (slope,) = torch.autograd.grad(model(batch).sum(), model[0].bias, create_graph=True)
            slope.norm().backward()
            optimizer.step()
        print(count)
    """
    outcome = shell.applying("workers=1 persistent_workers=true compile=true", WITH_OPTIMIZER, job)
    assert outcome.stdout == "4\n" and "differentiates" in gave_up(outcome)["compile=true"]


def test_a_gradient_penalty_that_begins_late_gets_its_true_gradients(shell):
    job = """
        import functools, weakref, torch
        torch.compile = functools.partial(torch.compile, backend="aot_eager")  # Needs no compiler.
        torch.manual_seed(0)
        layers = [torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh()]
        model = torch.nn.Sequential(*layers, torch.nn.Linear(16, 1))
        model[2].unused, kept, batches = torch.nn.Parameter(torch.ones(1)), [], weakref.WeakSet()
        model[2].unused.register_hook(lambda gradient: gradient.clamp(-1, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(12):
            x, noise = torch.randn(16, 8, requires_grad=True), torch.randn(16, 8)
            batches.add(noise)
            assert len(batches) < 3, "the losses that the job keeps hold their batches"
            out = model(model(x).expand(16, 8)).mul_(2)
            loss = out.square().mean() + model(noise).mean()
            kept.append(loss)
            if step >= 8:
                (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
                loss = loss + slope.norm()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(*(each.float().norm().item() for each in model.state_dict().values()))
    """
    applied = shell.applying("compile=true", job)
    assert "in step 9: the job differentiates" in gave_up(applied)["compile=true"]
    plain = shell.execute(sys.executable, "job.py")
    expected = pytest.approx([float(each) for each in plain.stdout.split()], rel=1e-3)
    assert [float(each) for each in applied.stdout.split()] == expected


def test_fp16_gives_up_on_a_model_that_overflows_by_itself(shell):
    job = """
        for _ in range(20):
            step(1e6 * x)
        print(all(each.isfinite().all() for each in model.parameters()))
    """
    frozen = WITH_OPTIMIZER.replace("lr=0.01", "lr=0")
    outcome = shell.applying("autocast=fp16", frozen, job)
    assert outcome.stdout == "True\n" and "overflows" in gave_up(outcome)["autocast=fp16"]


def test_ranks_keep_one_loss_scale_when_one_overflows_while_accumulating(shell):
    loop = """
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(8):
            optimizer.zero_grad()
            for part in range(2):
                with contextlib.nullcontext() if part else replica.no_sync():
                    loss = replica(torch.randn(2, 4)).square().mean()
                    (loss * (1000 if (step, part, rank) == (3, 0, 1) else 1)).backward()
            optimizer.step()
        os.write(1, b"%r\\n" % model.weight.tolist())
    """
    shell.write('fixes = ["autocast=fp16"]', name="whyidle.toml")
    job = shell.write(REPLICAS, loop)
    outcome = shell.python(job, flags=["--light", "--apply", "."])
    first, second = outcome.stdout.splitlines()
    assert first == second and "nan" not in first and outcome.in_force == {"autocast=fp16"}


@pytest.mark.slow
def test_a_trial_of_sharded_weights_runs_no_collective_of_its_own(shell):
    job = """
        import time, torch
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(128, 128))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        while True:
            optimizer.zero_grad()
            model(torch.randn(2, 128)).square().mean().backward()
            optimizer.step()
    """
    command = ["--try", "gc=freeze", "--budget", "90s", "--", sys.executable, *TORCHRUN]
    outcome = shell.whyidle("tune", "-o", "report.json", *command, shell.write(job))
    (trial,) = outcome.report["trials"]
    assert (trial["outcome"], outcome.report["starts"]) == ("no-difference", 1), outcome.stderr
    assert trial["rounds"] >= 4 and 0.8 < trial["speedup"] < 1.25 and trial["risk"] == "exact"
