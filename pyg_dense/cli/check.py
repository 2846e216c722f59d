"""``pyg-dense check``."""

from typing import Annotated

from typer import Exit, Option

from pyg_dense.config.options import Backend, Device


def check(
    benchmark: Annotated[bool, Option("--benchmark", help="Also time each model's steps.")] = False,
    backend: Backend = "auto",
    device: Device = "auto",
) -> None:
    """Verify this machine: compare every op and model with the plain reference."""
    import torch

    from pyg_dense.diagnostics.suite import describe_environment, list_checks
    from pyg_dense.diagnostics.timing import benchmark_models, format_table
    from pyg_dense.ops.backend import set_backend
    from pyg_dense.ops.compile_notice import announce_compilation
    from pyg_dense.predict.device import choose_device

    torch_device, failure_count = torch.device(choose_device(device)), 0
    with set_backend(backend):
        for label, text in describe_environment(torch_device).items():
            print(f"{label}: {text}")
        announce_compilation(torch_device)
        print(
            f"\n{'Check':34} {'Clouds':7} {'Precision':10} {'Forward error':21} {'Backward error':21} Result"
        )
        checks = list(list_checks(torch_device))
        for name, layout, precision, run in checks:
            try:
                comparison = run()
                errors = [f"{d.error:.1e} (max {d.tolerance:.2g})" if d else "" for d in comparison]
                result = "ok" if comparison.is_acceptable else "FAILED"
            except Exception as error:  # A crash is a finding too, and the other checks may still run.
                errors, result = ["", ""], f"FAILED: {' '.join(repr(error).split())}"
            failure_count += result != "ok"
            print(f"{name:34} {layout:7} {precision:10} {errors[0]:21} {errors[1]:21} {result}", flush=True)
        print(f"\n{len(checks) - failure_count} of {len(checks)} checks agree with the reference.")
        if benchmark:
            print(f"\n{format_table(benchmark_models(torch_device))}")
    if failure_count:
        raise Exit(1)
