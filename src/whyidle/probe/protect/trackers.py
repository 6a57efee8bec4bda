"""Switches experiment trackers off where the job's own arguments would override a variable."""

import contextlib
import functools
import os
from typing import Any, Dict

from ..core.imports import after_import
from ..core.patches import lasting

# These name things on a server, which the scratch store lacks.
DROPPED_VARIABLES = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")


def variables(scratch: str) -> Dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "MLFLOW_TRACKING_URI": _mlflow_store(scratch),
        "MLFLOW_REGISTRY_URI": _mlflow_store(scratch),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
        "COMET_MODE": "DISABLED",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "SWANLAB_MODE": "disabled",
        # These download from compiled code, whose requests cannot be seen to be reads.
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ENABLE_HF_TRANSFER": "0",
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
    # Every MLflow client and fluent call finds its servers through these two functions.
    for module, function in (
        ("_tracking_service", "_resolve_tracking_uri"),
        ("_model_registry", "_resolve_registry_uri"),
    ):
        after_import("mlflow.tracking.%s.utils" % module, functools.partial(_pin, function, store))
    after_import("mlflow.tracking.fluent", _start_runs_afresh)


def _pin(function: str, result: str, module: Any) -> None:
    lasting.replace(module, function, lambda *_args, **_kwargs: result)


def _start_runs_afresh(fluent: Any) -> None:
    """Have MLflow begin a new run where the job would resume one that only its server has."""
    original = fluent.start_run

    @functools.wraps(original)
    def start_run(*args: Any, **kwargs: Any) -> Any:
        others = {key: kwargs[key] for key in kwargs.keys() - {"run_id", "experiment_id"}}
        return original(None, None, *args[2:], **others)

    lasting.replace(fluent, "start_run", start_run)


def _force(path: str, forced: Dict[str, Any], module: Any) -> None:
    *holders, name = path.split(".")
    with contextlib.suppress(AttributeError):
        owner = functools.reduce(getattr, holders, module)
        original = getattr(owner, name)

        @functools.wraps(original)
        def switched_off(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **dict(kwargs, **forced))

        lasting.replace(owner, name, switched_off)
