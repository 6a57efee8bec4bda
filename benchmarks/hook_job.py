"""hook_job.py FORM: prints what the probe's hooks add to a step, in microseconds.

Two processes differ by more than the hooks cost, so one process takes steps with and without
them in turn. Untimed arithmetic fills each step up to 5 ms, so that the caches are as cold as in a
real job. A second figure is the CPU time of the probe's own threads, for each step.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator

import numpy as np

STEPS, SETTLING_STEPS, STEP_S, LEAST_PAD_S = 4400, 400, 0.005, 0.002
# A step this far over the median was preempted. The probe's own slow steps are far shorter.
PREEMPTED_S = 0.0015
FRAMEWORKS = ("torch", "tensorflow", "keras")

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Cores may differ in speed.
form = sys.argv[1]
rows, weights = np.ones((8, 768), "float32"), np.ones((768, 768), "float32")


def is_hook(value: object) -> bool:
    return type(value) is type(is_hook) and "/whyidle/probe/" in value.__code__.co_filename


def without_hooks(value: object) -> object:
    return without_hooks(value.__wrapped__) if is_hook(value) else value


def hooked_places() -> list[tuple[object, str]]:
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in FRAMEWORKS]
    kinds = {v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)}
    return [(o, n) for o in (*modules, *kinds) for n, v in list(vars(o).items()) if is_hook(v)]


def probe_threads_s() -> float:
    def is_probes(frame: object) -> bool:
        return bool(frame) and ("/probe/" in frame.f_code.co_filename or is_probes(frame.f_back))

    others = sys._current_frames().items()
    threads = [t for t, frame in others if t != threading.get_ident() and is_probes(frame)]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads)


def turns() -> Iterator[bool]:
    """The caller makes one step for each, with its hooks if it is true."""
    first = np.random.default_rng(0).integers(2, size=STEPS).tolist()
    places, times_s, until_s = [], {True: [], False: []}, 0.0
    for name, module in list(sys.modules.items()):
        if name.endswith(".core.loop"):  # The probe sees only every other step.
            module.DETAIL_EVERY_NS *= 2
    for step in range(STEPS):
        if step == SETTLING_STEPS:
            times_s, threads_s = {True: [], False: []}, probe_threads_s()
        if step == 60:
            places = hooked_places()
        # In a fixed order, one arm could meet every collection of garbage.
        hooked = step < 60 or step % 2 == first[step // 2]
        kept = [(owner, name, vars(owner)[name]) for owner, name in places]
        for owner, name, value in kept:
            # Both arms set them, since that empties the interpreter's caches.
            setattr(owner, name, value if hooked else without_hooks(value))
        until_s = max(until_s + STEP_S, time.perf_counter() + LEAST_PAD_S)
        while time.perf_counter() < until_s:
            rows @ weights
        start_s = time.perf_counter()
        yield hooked
        times_s[hooked].append(time.perf_counter() - start_s)
        for owner, name, value in () if hooked else kept:
            setattr(owner, name, value)
    added_s = np.array(times_s[True]) - np.array(times_s[False])
    sampling_s = (probe_threads_s() - threads_s) / (STEPS - SETTLING_STEPS)
    print(1e6 * added_s[np.abs(added_s) < PREEMPTED_S].mean(), 1e6 * sampling_s, flush=True)


def run_torch() -> None:
    import torch
    from torch import nn

    torch.set_num_threads(1)
    first = nn.EmbeddingBag(100, 8) if form == "tokens" else nn.Linear(32, 8)
    model = nn.Sequential(first, nn.ReLU(), nn.Linear(8, 8))
    by_hand = form in ("by-hand", "accumulation")
    parts = [model[0], model[2]] if form == "optimizers" else [] if by_hand else [model]
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in parts]
    real = torch.arange(32) < torch.randint(16, 33, (32, 1))
    inputs = torch.randint(1, 100, (32, 32)) * real if form == "tokens" else torch.randn(32, 32)
    data = [(inputs, torch.randint(2, (32,)))] * STEPS
    batches = iter(data if form == "no-loader" else torch.utils.data.DataLoader(data, None))
    for step, _ in enumerate(turns()):
        # Once a second, in a step of each kind.
        if form == "evaluation" and step % 200 in (20, 21):
            with torch.no_grad():
                model(inputs)
        x, y = next(batches)
        model.zero_grad()
        for _ in range(2 if form == "accumulation" else 1):
            nn.functional.cross_entropy(model(x), y).backward()
        for weight in model.parameters() if by_hand else ():
            weight.data -= 1e-3 * weight.grad
        for optimizer in optimizers:
            optimizer.step()


def run_jax() -> None:
    import jax

    def step(layer, x, y):
        loss, change = jax.value_and_grad(lambda each: ((x @ each - y) ** 2).mean())(layer)
        return layer - 0.001 * change, loss

    compiled, layer = jax.jit(step), np.zeros((32, 1), "float32")
    bare = getattr(compiled, "_whyidle_original", compiled)
    x, y = np.ones((32, 32), "float32"), np.ones((32, 1), "float32")
    losses = []
    for hooked in turns():
        layer, loss = (compiled if hooked else bare)(layer, x, y)
        # The probe holds the latest loss, so that both arms' would be freed in the hooked one.
        losses.append(loss.block_until_ready())


def run_tensorflow() -> None:
    import keras
    import tensorflow as tf

    model = keras.Sequential([keras.Input((32,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    dataset, remaining = (
        tf.data.Dataset.from_tensors((tf.ones((32, 32)), tf.ones((32, 1)))),
        turns(),
    )
    if form == "keras":
        wait = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: next(remaining, 0)
        )
        model.fit(dataset.repeat(STEPS + 1), verbose=0, shuffle=False, callbacks=[wait])
    else:
        step, batches = tf.function(model.train_step), iter(dataset.repeat())
        for _ in remaining:
            step(next(batches))


{"jax": run_jax, "keras": run_tensorflow, "tf.function": run_tensorflow}.get(form, run_torch)()
