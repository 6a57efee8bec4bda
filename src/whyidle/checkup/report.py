"""Puts an environment's problems together as the report of `check`."""

from whyidle.checkup.advice import machine_problem, problems_of
from whyidle.model.checkup import Checkup, Environment, FrameworkReport
from whyidle.model.report import DeviceReport, Finding, Throughput
from whyidle.probe.adapters import TITLES
from whyidle.rules import not_on_gpu


def judge_environment(environment: Environment) -> Checkup:
    machine = environment.machine
    frameworks = [_framework(name, environment) for name in TITLES]
    installed = [each for each in frameworks if each.installed]
    failing = [each for each in installed if not each.on_gpu]
    # A ROCm build computes on a GPU that NVIDIA's driver knows nothing of.
    obstacle = machine_problem(environment) if len(failing) == len(installed) else None
    names = [TITLES[each.name] for each in failing or installed]
    titles = " and ".join(names).replace(" and ", ", ", max(len(names) - 2, 0))
    if not installed:
        verdict = "unknown"
        summary = "This Python has no PyTorch, TensorFlow or JAX. Name another with --python."
    elif not failing:
        verdict, summary = "healthy", f"{titles} can compute on the GPU."
    elif machine.gpus or environment.has_nvidia_hardware:
        verdict, summary = not_on_gpu.RULE.name, f"{titles} cannot compute on the GPU."
    else:
        verdict, summary = "unknown", f"There is no GPU here for {titles} to compute on."
    devices = [
        DeviceReport(f"cuda:{gpu.index}", 0, gpu.name, None, None, None, None)
        for gpu in machine.gpus
    ]
    findings = [
        Finding(
            rule=not_on_gpu.RULE.name,
            share=None,
            at_most=None,
            estimated=False,
            ranks=[0],
            devices=[device.id for device in devices],
            where=[],
            message=problem.message,
            evidence={"framework": each.name, "cause": problem.cause},
            advice=problem.commands,
            fixes=[],
        )
        for each in failing
        for problem in ([obstacle] if obstacle else []) + each.problems
        if verdict == not_on_gpu.RULE.name
    ]
    return Checkup(
        verdict=verdict,
        summary=summary,
        throughput=Throughput(),
        devices=devices,
        findings=findings,
        would_not_help=[],
        notes=[],
        python=environment.python,
        driver_version=machine.driver_version,
        cuda_version="{}.{}".format(*machine.cuda_version) if machine.cuda_version else None,
        machine_problem=obstacle,
        frameworks=frameworks,
    )


def _framework(name: str, environment: Environment) -> FrameworkReport:
    attempt = environment.attempts.get(name)
    if attempt is None:
        return FrameworkReport(name, installed=False)
    works = attempt.stage == "done"
    problems = [] if works else problems_of(name, environment)
    return FrameworkReport(name, True, attempt.version, works, attempt.device, problems)
