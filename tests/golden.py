"""Reads the float64 reference values of the authors' code. data/README.md gives their layout."""

import json
from pathlib import Path

import numpy as np
import torch

DATA = Path(__file__).parent / "data"
FIELDS = {"gamma": "norm.weight", "beta": "norm.bias", "mean": "norm.running_mean", "var": "norm.running_var"}


def load_arrays(path):
    with np.load(path) as file:
        arrays = {key: torch.from_numpy(file[key]) for key in file if key != "config"}
        config = json.loads(str(file["config"])) if "config" in file else None
    return {k: v.double() if v.is_floating_point() else v.long() for k, v in arrays.items()}, config


def assert_matches(actual, expected, name):
    assert actual.shape == expected.shape, name
    if expected.is_floating_point():
        assert (actual - expected).abs().max() <= 1e-9 * max(1, expected.abs().max()), name
    else:
        assert torch.equal(actual, expected), name


class Case:
    def __init__(self, name):
        self.arrays, self.config = load_arrays(DATA / f"{name}.npz")

    def get_section(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def get_width(self, name):
        return self.arrays[f"in/{name}"].size(-1)

    def check(self, module, run, names=None):
        """Compares the stored arrays with `run(**inputs)`. `names` maps stored module names to ours."""
        module.double()
        tensors = module.state_dict(keep_vars=True)

        def get_state_key(key):
            module_name, field = key.rsplit(".", 1)
            module_name = (names or {}).get(module_name, module_name)
            if field in FIELDS:
                return f"{module_name}.{FIELDS[field]}"
            field = {"W": "weight", "b": "bias"}[field]
            return (
                f"{module_name}.{field}"
                if f"{module_name}.{field}" in tensors
                else f"{module_name}.lin.{field}"
            )

        loaded = module.load_state_dict(
            {get_state_key(k): v for k, v in self.get_section("w/").items()}, strict=False
        )
        assert not loaded.unexpected_keys
        assert all(key.endswith("num_batches_tracked") for key in loaded.missing_keys)
        inputs = {
            k: v.clone().requires_grad_(v.is_floating_point()) for k, v in self.get_section("in/").items()
        }

        for mode, grad_enabled in [("eval", False), ("eval", True), ("train", True)]:
            expected = self.get_section(f"{mode}/")
            if not expected:
                continue
            module.train(mode == "train")
            with torch.set_grad_enabled(grad_enabled):
                results = run(**inputs)
            if "scalar" in expected:
                results["scalar"] = sum((results[k] * v).sum() for k, v in self.get_section("cot/").items())
                results["scalar"].backward()
            for name, value in expected.items():
                assert_matches(results[name], value, f"{mode}/{name}")
        for name, value in self.get_section("after/").items():
            assert_matches(tensors[get_state_key(name)], value, f"after/{name}")
        for name, value in self.get_section("grad/in/").items():
            assert_matches(inputs[name].grad, value, f"grad/in/{name}")
        for name, value in self.get_section("grad/w/").items():
            assert_matches(tensors[get_state_key(name)].grad, value, f"grad/w/{name}")
