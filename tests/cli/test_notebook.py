import html
import sys

import pytest
from jupyter_client.manager import start_new_kernel

SETUP = """
import gc, sys, threading, time, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.randn(4, 8)

def train(optimizer):
    for x in torch.utils.data.DataLoader(Slow(), batch_size=None):
        model(x).sum().backward()
        optimizer.step()
"""
# Anything of the probe's that a module or a class of a framework still refers to.
HOOKS = """
def hooks():
    file = lambda value: getattr(getattr(value, "__code__", 0), "co_filename", "")
    ours = lambda value: "/whyidle/probe/" in file(value)
    names = ("torch", "jax", "keras", "tensorflow", "optax")
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in names]
    modules = list(filter(None, modules))
    kinds = [v for m in modules for v in list(vars(m).values()) if issubclass(type(v), type)]
    values = [v for owner in (*modules, *kinds) for v in list(vars(owner).values())]
    registry = sys.modules.get("torch.nn.modules.module")
    values += [*gc.callbacks, *getattr(registry, "_global_forward_pre_hooks", {}).values()]
    values = [v.__func__ if type(v).__name__ in ("staticmethod", "method") else v for v in values]
    found = [v.__name__ for v in values if type(v).__name__ == "function" and ours(v)]
    found += [each for each in sys.meta_path if "whyidle.probe" in type(each).__module__]
    return found + [each for each in threading.enumerate() if "whyidle" in each.name]
"""


@pytest.fixture
def cell(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def execute(code):
        messages = []
        client.execute_interactive(code, timeout=120, output_hook=messages.append)
        return {each["msg_type"]: each["content"] for each in messages}

    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.long
def test_in_a_real_kernel(cell, tmp_path):
    assert "error" not in cell(SETUP + HOOKS + "%load_ext whyidle\nimport whyidle")
    shown = cell("%%whyidle -o report.md\ntrain(optimizer)\nkept = 7")["display_data"]["data"]
    assert "slow-input" in shown["text/plain"] and "time.sleep(0.02)" in shown["text/plain"]
    assert "run_cell_magic" not in shown["text/plain"]
    assert 'id="timeline"' in html.unescape(shown["text/html"])
    assert (tmp_path / "report.md").exists()

    second = cell(
        "with whyidle.watch() as run:\n"
        "    during = len(hooks())\n"
        "    train(torch.optim.Adam(model.parameters()))\n"
        "    1 / 0"
    )
    assert second["error"]["ename"] == "ZeroDivisionError" and "display_data" in second
    after = cell("print(kept, during > 10, hooks(), run.report.throughput.steps)")
    assert after["stream"]["text"] == "7 True [] 30\n"
    explained = cell("print(whyidle.explain(run.save('saved')) == run.report)")
    assert explained["stream"]["text"] == "True\n"


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
@pytest.mark.slow
def test_keras_in_a_plain_script(shell, backend):
    shell.env["KERAS_BACKEND"] = backend
    job = shell.write(
        "import gc, sys, threading, whyidle",
        HOOKS,
        """
        from keras_common import batches, regressor
        model = regressor()
        for _ in range(2):
            with whyidle.watch() as run:
                model.fit(batches(), steps_per_epoch=30, verbose=0, shuffle=False)
            print(run.report.throughput.steps, "compute" in run.report.devices[0].ledger.causes_ms)
        print(hooks())
        """,
    )
    outcome = shell.execute(sys.executable, job)
    assert outcome.stdout == "30 True\n30 True\n[]\n", outcome.stderr
    assert "ms a step" in outcome.stderr
