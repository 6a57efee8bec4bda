import sys

import pytest

from whyidle.model.plan import Block, Setup
from whyidle.sandbox.workspace import open_workspace
from whyidle.tune.runner import Runner
from whyidle.tune.sandboxed import SandboxLauncher

COMMON = "import time, jax, jax.numpy as jnp, numpy as np, optax\nfrom jax_common import *"


def test_queued_steps_are_neither_taken_for_fast_nor_waited_for(shell):
    outcome = shell.script(
        COMMON,
        """
        weights = jax.block_until_ready(train_step(initial_weights(), X)[0])
        ahead = 0
        for steps in (30, 44):  # The first ones take it through the profiler window.
            started = time.monotonic()
            for _ in range(steps):
                weights, loss = train_step(weights, X)
                ahead += not loss.is_ready()
            float(loss)
        print(ahead, (time.monotonic() - started) / 44 * 1000)
        time.sleep(0.5)
        """,
    )
    ahead, true_ms = map(float, outcome.stdout.split())
    assert ahead >= 50
    assert outcome.report["throughput"]["steps"] == 75
    assert outcome.report["throughput"]["step_ms"] == pytest.approx(true_ms, rel=0.4)


def test_host_work_behind_a_busy_device_costs_nothing(shell):
    outcome = shell.script(
        COMMON,
        """
        def next_batch():
            time.sleep(0.002)
            return large
        weights, large = initial_weights(), np.tile(X, (4, 1))
        for step in range(40):
            weights, loss = train_step(weights, next_batch())
            if step % 10 == 0:
                print(float(loss))
        """,
    )
    assert outcome.report["verdict"] == "healthy", outcome.stderr


OPTAX = """
    ids = np.random.default_rng(0).integers(1, 50, (8, 12), dtype="int32")
    ids[::2, 6:] = 0
    params = {"table": jax.random.normal(jax.random.key(0), (50, 8))}
    frozen = jnp.ones((8, 8))
    optimizer = optax.adam(0.01)
    state = optimizer.init(params)
    loss = lambda params, frozen, batch: (params["table"][batch["ids"]] @ frozen).var()

    def update(params, state, gradients):
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, changes), state

    def step(params, state, frozen, batch):
        return update(params, state, jax.grad(loss)(params, frozen, batch))
"""
LOOPS = {
    "donated": """
        step = jax.jit(step, donate_argnums=(0, 1))
        for _ in range(80):
            params, state = step(params, state, frozen, {"ids": ids.copy()})
    """,
    "ahead of time": """
        step = jax.jit(step).lower(params, state, frozen, {"ids": ids}).compile()
        for _ in range(80):
            params, state = step(params, state, frozen, {"ids": ids.copy()})
    """,
    "scanned": """
        def body(carry, ids):
            return step(*carry, frozen, {"ids": ids}), None
        four_steps = jax.jit(lambda carry, many: jax.lax.scan(body, carry, many)[0])
        for _ in range(20):
            params, state = four_steps((params, state), np.stack([ids] * 4))
    """,
    "moments passed in": """
        gradients = jax.jit(lambda params, state, batch: jax.grad(loss)(params, frozen, batch))
        update = jax.jit(update)
        for _ in range(80):
            changes = gradients(params, state, {"ids": jnp.array(ids)})
            params, state = update(params, state, changes)
    """,
    "eager": """
        for _ in range(80):
            params, state = step(params, state, frozen, {"ids": ids.copy()})
    """,
    "accumulating": """
        gradients, update = jax.jit(jax.grad(loss)), jax.jit(update)
        for _ in range(80):
            halves = [gradients(params, frozen, {"ids": half}) for half in (ids[:4], ids[4:])]
            params, state = update(params, state, jax.tree.map(jnp.add, *halves))
    """,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_steps_samples_and_tokens(shell, loop):
    job = shell.write(COMMON, OPTAX, LOOPS[loop], "print(params['table'].sum())")
    outcome = shell.python(job)
    assert "switched off" not in outcome.stderr
    assert outcome.report["throughput"]["steps"] == 80
    assert outcome.per_step("samples_per_s") == pytest.approx(8)
    assert outcome.per_step("tokens_per_s") == pytest.approx(72, rel=0.05)
    if loop == "donated":
        assert outcome.stdout == shell.execute(sys.executable, job).stdout != ""


SPREAD = {
    "pmap": """
        step = jax.pmap(train_step)
        weights = jax.tree.map(lambda layer: jnp.stack([layer] * 2), initial_weights())
        x = X.reshape(2, 128, -1)
    """,
    "sharding": """
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
        placed = lambda *axes: jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        step, weights = train_step, jax.device_put(initial_weights(), placed())
        x = jax.device_put(X, placed("rows"))
    """,
}


@pytest.mark.parametrize("way", SPREAD)
@pytest.mark.slow
def test_two_virtual_devices_add_up(shell, way):
    shell.env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    loop = "for _ in range(40):\n    weights, loss = step(weights, x)\n    loss.block_until_ready()"
    outcome = shell.script(COMMON, SPREAD[way], loop)
    assert outcome.report["throughput"]["steps"] == 40
    assert outcome.per_step("samples_per_s") == pytest.approx(256)
    devices = outcome.report["devices"]
    assert [each["id"] for each in devices] == ["cpu:0", "cpu:1"]
    assert all(each["ledger"]["causes_ms"]["compute"] > 0 for each in devices)


def test_a_compiled_function_can_still_do_all_that_it_did(shell):
    outcome = shell.script(
        COMMON,
        """
        import copy, functools, inspect

        class Scaled:
            @functools.partial(jax.jit, static_argnums=0)
            def twice(self, x):
                return 2 * x

        @jax.jit(static_argnames="power")
        def raised(x, power=2):
            "Its text."
            return x ** power

        weights = initial_weights()
        for step in range(30):
            if step == 12:
                jax.profiler.start_trace("logs")
            weights, _ = train_step(weights, X)
        jax.profiler.stop_trace()
        print(Scaled().twice(2), raised(2, power=3), raised.__doc__, inspect.signature(raised))
        print(copy.copy(raised)(3), copy.deepcopy(raised)(3), jax.grad(raised)(1.0))
        print(raised.eval_shape(1.0).shape, isinstance(raised, jax.stages.Wrapped))
        """,
    )
    assert outcome.stdout == "4 8 Its text. (x, power=2)\n9 9 2.0\n() True\n"
    assert list(shell.folder.glob("logs/**/*.xplane.pb"))


def test_a_trial_is_timed_and_keeps_each_steps_loss_and_batch(shell, monkeypatch):
    loop = """
        import jax, numpy as np
        grad = jax.value_and_grad(lambda weight, x: ((x @ weight - 1) ** 2).mean())
        @jax.jit
        def step(weight, x):
            loss, gradient = grad(weight, x)
            return weight - 0.1 * gradient, {"loss": loss}
        weight = np.zeros(4, "float32")
        while True:
            weight, _ = step(weight, np.random.rand(8, 4))
    """
    monkeypatch.chdir(shell.folder)
    with open_workspace() as workspace:
        runner = Runner(SandboxLauncher([sys.executable, str(shell.write(loop))], workspace), 100)
        run = runner.start(Setup(), Block(5, 20, checks=True))
        runner.close()
    assert (run.work.steps, run.work.samples, len(run.losses)) == (20, 160, 25)
    assert run.losses[0] == 1 and run.losses[-1] < 0.2
    assert len(set(run.facts.batches)) == 25 and run.facts.draws
