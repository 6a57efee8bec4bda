"""Switches experiment trackers off where the job's own arguments would override a variable."""

import contextlib
import functools
import os
from typing import Any, Dict

from ..imports import after_import

ALTERING_METHODS = ("PUT", "PATCH", "DELETE")


def variables(scratch: str) -> Dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": _mlflow_store(scratch),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "COMET_MODE": "DISABLED",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
    }


def _mlflow_store(scratch: str) -> str:
    return "file://" + os.path.join(scratch, "root", ".mlruns")


def install(scratch: str) -> None:
    store = _mlflow_store(scratch)
    for module, path, forced in (
        ("wandb", "init", {"mode": "disabled"}),
        ("swanlab", "init", {"mode": "disabled"}),
        ("neptune", "Run.__init__", {"mode": "debug"}),
        ("comet_ml", "Experiment.__init__", {"disabled": True}),
        ("comet_ml", "start", {"online": False}),
    ):
        after_import(module, functools.partial(_force, path, forced))
    # Every MLflow client and fluent call finds its server through this one function.
    after_import(
        "mlflow.tracking._tracking_service.utils",
        lambda module: setattr(module, "_resolve_tracking_uri", lambda *_, **__: store),
    )
    after_import("huggingface_hub.hf_api", _skip_commits)
    after_import("http.client", _refuse_uploads)


def _force(path: str, forced: Dict[str, Any], module: Any) -> None:
    *holders, name = path.split(".")
    with contextlib.suppress(AttributeError):
        owner = functools.reduce(getattr, holders, module)
        original = getattr(owner, name)

        @functools.wraps(original)
        def switched_off(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **dict(kwargs, **forced))

        setattr(owner, name, switched_off)


def _skip_commits(hub: Any) -> None:
    def create_commit(*_args: Any, **_kwargs: Any) -> None:
        raise PermissionError("a whyidle trial may not push to the Hugging Face Hub")

    hub.HfApi.create_commit = hub.create_commit = create_commit


def _refuse_uploads(client: Any) -> None:
    """Object stores hold checkpoints too, and these are the verbs that change them."""
    original = client.HTTPConnection.putrequest

    @functools.wraps(original)
    def putrequest(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        # Cloud clients get their credentials with a PUT, from a link-local address.
        if method.upper() in ALTERING_METHODS and not self.host.startswith("169.254."):
            raise PermissionError("a whyidle trial may not send %s to %s" % (method, self.host))
        return original(self, method, *args, **kwargs)

    client.HTTPConnection.putrequest = putrequest
