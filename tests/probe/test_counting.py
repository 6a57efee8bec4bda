"""Steps, samples and tokens, however the loop is written."""

import pytest
from planted import TINY, WITH_OPTIMIZER

from whyidle.model.cause import Cause
from whyidle.readers import storage

LOOPS = {
    "accumulation": """
        optimizer = torch.optim.Adam(model.parameters())
        for n, (batch,) in enumerate(DataLoader(TensorDataset(torch.randn(360, 8)), batch_size=4)):
            model(batch).sum().backward()
            if n % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    """,
    "two optimizers with a backward pass each": """
        critic = nn.Linear(1, 1)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, model)]
        for _ in range(30):
            for optimizer in optimizers:
                optimizer.zero_grad()
                critic(model(x[:12])).mean().backward()
                optimizer.step()
    """,
    "one optimizer after another": """
        for part in (model[2], model):
            optimizer = torch.optim.SGD(part.parameters(), lr=0.01)
            for _ in range(15):
                model(x[:12]).mean().backward()
                optimizer.step()
    """,
    "custom optimizers, nested": """
        class Clipped(torch.optim.SGD):
            def step(self):
                super().step()

        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner = inner

            def step(self):
                self.inner.step()

        torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = Wrapper(Clipped(model.parameters(), lr=0.01))
        for _ in range(30):
            model(x[:12]).mean().backward()
            optimizer.step()
    """,
    "hand-written update through .data, with accumulation": """
        for _ in range(30):
            for _ in range(2):
                model(x[:6]).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad
                weight.grad.data.zero_()
    """,
    "hand-written update from autograd.grad": """
        def main():
            for _ in range(30):
                weights = list(model.parameters())
                gradients = torch.autograd.grad(model(x[:12]).square().mean(), weights)
                with torch.no_grad():
                    for weight, gradient in zip(weights, gradients):
                        weight -= 0.01 * gradient
        main()
    """,
    "validation and a vocabulary pass are not training": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        training = DataLoader(torch.randn(60, 8), batch_size=12)
        validation = DataLoader(torch.randn(70, 8), batch_size=7)
        list(training)
        for _ in range(6):
            model.train()
            for batch in training:
                model(batch).mean().backward()
                optimizer.step()
            model.eval()
            for batch in validation:
                model(batch)
            with torch.no_grad():
                for batch in training:
                    model(batch)
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_thirty_steps_of_twelve_samples(shell, loop):
    outcome = shell.script(TINY, LOOPS[loop])
    assert outcome.report["throughput"]["steps"] == 30
    assert outcome.per_step("samples_per_s") == pytest.approx(12)
    assert outcome.report["throughput"]["tokens_per_s"] is None
    assert "compute" in outcome.report["devices"][0]["ledger"]["causes_ms"]


def test_counts_hold_once_most_steps_are_only_timed(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        import time
        text = nn.Sequential(nn.EmbeddingBag(9, 8), model)
        optimizer = torch.optim.SGD(text.parameters(), lr=0.01)
        lengths = torch.tensor([2, 4, 6, 8] * 100)
        rows = (torch.arange(8) < lengths[:, None]).long()
        for epoch in range(6):
            for batch in DataLoader(rows, batch_size=4):
                text(batch).mean().backward()
                optimizer.step()
            text.eval()
            text(rows), time.sleep(0.2), text(rows)
            text.train()
        """,
    )
    assert outcome.report["throughput"]["steps"] == 600
    assert outcome.per_step("samples_per_s") == pytest.approx(4)
    assert outcome.per_step("tokens_per_s") == pytest.approx(20)
    assert outcome.report["verdict"] == "evaluation-stall"
    assert outcome.report["findings"][0]["evidence"]["count"] == 5


def test_an_evaluation_that_never_calls_eval_is_seen_late_in_a_run(shell):
    outcome = shell.script(
        WITH_OPTIMIZER,
        """
        import time
        for n in range(1, 1000):
            step()
            if n % 200 == 0:
                with torch.no_grad():
                    for _ in range(50):
                        model(x), time.sleep(0.01)
        """,
    )
    assert outcome.report["throughput"]["steps"] == 999
    assert outcome.report["verdict"] == "evaluation-stall"


@pytest.mark.parametrize(("flags", "steps"), [([], 500), (["--steps", "321"], 321)])
def test_many_hand_written_updates(shell, flags, steps):
    loop = """
        for _ in range(500):
            model(x).mean().backward()
            for weight in model.parameters():
                weight.data -= 0.01 * weight.grad
                weight.grad = None
    """
    outcome = shell.script(TINY, loop, flags=flags)
    assert outcome.report["throughput"]["steps"] == steps
    assert outcome.per_step("samples_per_s") == pytest.approx(16)


def test_a_weight_that_is_never_updated_is_passed_over(shell):
    loop = """
        for _ in range(200):
            model(x).mean().backward()
            model[2].weight.data -= 0.01
    """
    assert shell.script(TINY, loop).report["throughput"]["steps"] > 100


@pytest.mark.slow
def test_lightning(shell):
    outcome = shell.script("""
        import lightning, torch
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Sequential(*(torch.nn.Linear(768, 768) for _ in range(3)))

            def training_step(self, batch, _):
                loss = self.net(batch).square().mean()
                self.log("loss", loss)
                return loss

            def validation_step(self, batch, _):
                self.net(batch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        loader = lambda count: DataLoader(torch.randn(count, 128, 768), batch_size=None)
        trainer = lightning.Trainer(
            max_epochs=2, accumulate_grad_batches=2, accelerator="cpu", enable_checkpointing=False
        )
        trainer.fit(Model(), loader(40), loader(2))
    """)
    assert outcome.report["throughput"]["steps"] == 40
    assert outcome.per_step("samples_per_s") == pytest.approx(256)
    assert outcome.report["verdict"] == "healthy", outcome.stderr
    assert "evaluation" in outcome.report["devices"][0]["ledger"]["causes_ms"]


@pytest.mark.long
def test_hugging_face_trainer(shell):
    outcome = shell.script("""
        import torch
        from transformers import BertConfig, BertForSequenceClassification
        from transformers import Trainer, TrainingArguments

        config = BertConfig(
            vocab_size=100, hidden_size=128, num_hidden_layers=2, num_attention_heads=2,
            intermediate_size=512,
        )
        mask = (torch.arange(96) < 12).long()
        rows = [
            {"input_ids": torch.randint(1, 100, (96,)) * mask, "attention_mask": mask, "labels": 1}
            for _ in range(800)
        ]
        arguments = TrainingArguments(
            "out", max_steps=30, per_device_train_batch_size=4, gradient_accumulation_steps=2,
            eval_strategy="steps", eval_steps=25, report_to=[], use_cpu=True,
        )
        model = BertForSequenceClassification(config)
        Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]).train()
    """)
    assert outcome.report["throughput"]["steps"] == 30
    assert outcome.per_step("samples_per_s") == pytest.approx(8)
    assert outcome.per_step("tokens_per_s") == pytest.approx(8 * 12)
    assert outcome.report["verdict"] == "padding", outcome.stderr
    assert "evaluation" in outcome.report["devices"][0]["ledger"]["causes_ms"]


@pytest.mark.slow
def test_ranks_add_up(shell):
    job = shell.write(
        WITH_OPTIMIZER,
        """
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        for _ in range(300):
            step()
        torch.distributed.destroy_process_group()
        """,
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    outcome = shell.python(*torchrun, "--nproc-per-node=2", job)
    assert [device["rank"] for device in outcome.report["devices"]] == [0, 1], outcome.stderr
    assert outcome.report["throughput"]["steps"] == 300
    assert outcome.per_step("samples_per_s") == pytest.approx(32, rel=0.25)


def test_tokens_of_an_evaluation_before_training_are_not_taken_for_a_steps(shell):
    outcome = shell.script(
        TINY,
        """
        embed = nn.Embedding(9, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with torch.no_grad():
            for ids in DataLoader(torch.ones(100, 20, dtype=torch.long), 100):
                embed(ids)
        for texts in DataLoader(["a b"] * 120, 4, collate_fn=list):
            model(torch.randn(len(texts), 8)).sum().backward()
            optimizer.step()
        """,
    )
    assert outcome.per_step("samples_per_s") == pytest.approx(4)
    assert outcome.report["throughput"]["tokens_per_s"] is None


def test_workers_of_a_fork_server_belong_to_their_trainer(shell):
    """From Python 3.14 that is the default, and their parent is then the server."""
    job = """
        import json, os, pathlib, torch
        if __name__ == "__main__":
            server = {"num_workers": 1, "multiprocessing_context": "forkserver"}
            list(torch.utils.data.DataLoader([1], **server))
            journals = pathlib.Path(os.environ["WHYIDLE_JOURNAL"]).glob("*.jsonl")
            records = [json.loads(line) for each in journals for line in each.open()]
            parents = [each[3] for each in records if each[:2] == ["Process", "worker"]]
            print(parents == [os.getpid()])
    """
    assert shell.script(job).stdout == "True\n"


@pytest.mark.parametrize("runner", ["threading.Thread", "multiprocessing.Process"])
def test_no_step_is_lost_where_no_exit_handler_runs(shell, runner):
    job = f"""
        import multiprocessing, os, threading, torch
        def train():
            weight = torch.ones(1, requires_grad=True)
            optimizer = torch.optim.SGD([weight], 0.1)
            for _ in range(120):
                weight.sum().backward()
                optimizer.step()
        trainer = {runner}(target=train)
        trainer.start()
        trainer.join()
        os._exit(0)
    """
    assert shell.script(job, flags=["--light"]).report["throughput"]["steps"] == 120


LONG_LOOPS = {
    "several optimizers, of which the second then goes on alone": """
        first, second = (torch.optim.SGD(model[n].parameters(), lr=0.01) for n in (0, 2))
        for n in range(600):
            model(x).mean().backward()
            n < 400 and first.step()
            second.step()
    """,
    "an optimizer that calls its base class": """
        class Clipped(torch.optim.SGD):
            def step(self):
                super().step()
        torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = Clipped(model.parameters(), lr=0.01)
        for _ in range(600):
            model(x).mean().backward()
            optimizer.step()
    """,
    "one optimizer that is stepped for each group, as by ZeRO": """
        optimizer = torch.optim.SGD([{"params": model[n].parameters()} for n in (0, 2)], lr=0.01)
        groups = list(optimizer.param_groups)
        for _ in range(600):
            model(x).mean().backward()
            for group in groups:
                optimizer.param_groups = [group]
                optimizer.step()
    """,
    "an optimizer for each weight, which steps in the backward pass": """
        for weight in model.parameters():
            optimizer = torch.optim.SGD([weight], lr=0.01)
            weight.register_post_accumulate_grad_hook(lambda _, own=optimizer: own.step())
        for _ in range(600):
            model.zero_grad()
            model(x).mean().backward()
    """,
    "two loaders in every step": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for halves in zip(*(DataLoader(torch.randn(4800, 8), 8) for _ in range(2))):
            model(torch.cat(halves)).mean().backward()
            optimizer.step()
    """,
    "uneven accumulation by hand": """
        for n in range(600):
            for part in x.chunk(2 if n % 7 else 4):
                model(part).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.01 * (weight.grad.clamp(-0.5, 0.5) + 1)
                weight.grad.data.zero_()
    """,
    "evaluation with no eval()": """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for n in range(1, 601):
            model(x).mean().backward()
            optimizer.step()
            if n % 50 == 0:
                with torch.no_grad():
                    model(x), model(x)
    """,
}


@pytest.mark.parametrize("loop", LONG_LOOPS)
def test_irregular_loops_lose_no_step_while_few_are_watched_in_detail(shell, loop):
    outcome = shell.script(TINY, LONG_LOOPS[loop], flags=["--light", "--save", "run"])
    run = storage.load(next(shell.folder.glob("run/*")).read_bytes()).processes[0].run
    assert len(run.steps) == 600 and run.steps.counted.mean() < 0.3
    assert outcome.per_step("samples_per_s") == pytest.approx(16, rel=0.01)
    assert (run.spans.cause == Cause.EVALUATION).sum() == (11 if "eval" in loop else 0)
