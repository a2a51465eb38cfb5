"""Runs the bundle that `scripts/gpu-check bundle` builds, and writes one JSON result.

It needs torch 2.11, torchvision, safetensors, Pillow and pytest in this Python, a C compiler, and
compute-sanitizer. Each step has a time limit, and the result is rewritten after each, so a step
that fails or hangs costs only itself. Exit 0: every step passed; 1: not every step did.
"""

import argparse
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BITMEND, SUITE = HERE / "bin" / "bitmend", HERE / "bin" / "backends"
# Between them these launch every kernel. A sanitizer slows kernels a hundredfold.
RACECHECK_TESTS = [
    "cuda::forward::the_forward_reads_repaired",
    "cuda::forward::forwards_that_ran_ahead",
    "cuda::forward::an_approximate_answer",
    "cuda::forward::the_remaining_kernels",
]
MEMCHECK_TESTS = ["cuda::forward", "equivalence::under_exact", "regions::"]
# These need the driver's test double, and fail on a GPU.
EMULATED_TESTS = "cuda::emulated"
# These tests are steps of their own: the first needs Triton and a C compiler, and takes long.
COMPILED, GRAPHED = "test_reduce_overhead", "test_a_graphed_callable"
# What depends on where torch's memory comes from.
ALLOCATOR_TESTS = (
    "flip_is_repaired or wiped_run or inject or captured or equal_bytes or between_devices"
)
MAKE_INPUTS = """
import json, numpy, PIL.Image, safetensors.torch, torch, torchvision
torch.manual_seed(0)
model = torchvision.models.resnet50(zero_init_residual=True)
safetensors.torch.save_file(model.state_dict(), "model.safetensors")
json.dump({"label_names": [str(n) for n in range(1000)]}, open("config.json", "w"))
pixels = numpy.random.default_rng(0).integers(0, 256, (256, 256, 3), "uint8")
PIL.Image.fromarray(pixels).save("image.png")
"""


class Failed(Exception):
    """The step found something wrong."""


class Skipped(Exception):
    """The step cannot run here."""


class Check:
    """The steps, and what they share."""

    def __init__(self, folder: Path, weights: Path | None, photos: Path | None) -> None:
        self.folder, self.weights, self.photos = folder, weights, photos
        self.deadline, self.emulated, self.gpus = 0.0, False, 0
        with zipfile.ZipFile(next(HERE.glob("*.whl"))) as wheel:
            wheel.extractall(folder / "site")
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            sys.exit(f"{sys.executable} has no torch")
        # The programs were linked against a libtorch in another place.
        libraries = [str(Path(torch.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
            "PYTHONPATH": str(folder / "site"),
            "BITMEND_TEST_CUDA": "1",
            "CI": "true",
            "HF_HUB_OFFLINE": "1",
            "RUST_BACKTRACE": "1",
        }

    @property
    def torch_device(self) -> str:
        """torch cannot compute on the test double, so a rehearsal uses the CPU."""
        return "cpu" if self.emulated else "cuda"

    def run(self, *command: str | Path, **variables: str) -> str:
        """Returns what a command prints, or fails with the end of all that it said."""
        process = subprocess.Popen(
            command,
            cwd=self.folder,
            env=self.environment | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        try:
            out, err = process.communicate(timeout=max(self.deadline - time.monotonic(), 1))
            problem = f"exit {process.returncode}" if process.returncode else None
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            (out, err), problem = process.communicate(), "out of time"
        if problem:
            raise Failed(f"{' '.join(map(str, command))}: {problem}\n{out[-6000:]}\n{err[-3000:]}")
        return out

    def doctor(self) -> Any:
        findings = json.loads(self.run(BITMEND, "doctor", "--json"))
        devices = findings["cuda"]["devices"]
        self.emulated = any(device["emulated"] for device in devices)
        self.gpus = len(devices)
        if not (devices and devices[0]["self_test_passed"]):
            raise Failed(json.dumps(findings["cuda"]))
        return findings

    def kernel_benchmark(self) -> Any:
        return json.loads(self.run(HERE / "bin" / "cuda"))

    def python_benchmark(self) -> Any:
        small = ["--device=cpu", "--batch=1", "--rounds=1"] if self.emulated else []
        result = json.loads(self.run(sys.executable, HERE / "bench.py", *small))
        return result | {"figures": None} if self.emulated else result

    @property
    def comparison_options(self) -> list[str]:
        size = ["--batch=1", "--rounds=1"] if self.emulated else ["--rounds=100"]
        return ["--json", f"--device={self.torch_device}", *size]

    def compare_tch(self) -> Any:
        self.run(sys.executable, "-c", MAKE_INPUTS)
        output = self.run(BITMEND, "bench", "--weights=model.safetensors", *self.comparison_options)
        return None if self.emulated else json.loads(output)

    def compare(self, *options: str) -> Any:
        """Beside the alternatives, in the same run."""
        if self.emulated and options != ("--without=compiled",):
            raise Skipped("CUDA graphs and compiled kernels need a GPU")
        script = [sys.executable, HERE / "compare.py", "--random-weights", "--flips=0"]
        output = self.run(*script, *self.comparison_options, *options)
        return None if self.emulated else json.loads(output)

    def suite(self, *filters: str, under: tuple[str, ...] = ()) -> Any:
        output = self.run(*under, SUITE, "--test-threads=1", f"--skip={EMULATED_TESTS}", *filters)
        for name in filters:
            if f"test {name}" not in output:
                raise Failed(f"no test is named {name}")
        return re.findall(r"^test result.*|^=+ .*SUMMARY.*", output, re.MULTILINE)

    def sanitize(self, tool: str, tests: list[str]) -> Any:
        places = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin"])
        sanitizer = shutil.which("compute-sanitizer", path=places)
        if self.emulated:
            self.suite(*tests)
            raise Skipped("compute-sanitizer needs a GPU; its tests pass without it")
        if sanitizer is None:
            raise Skipped("compute-sanitizer is not installed")
        # One test has the driver refuse an address on purpose.
        options = ("--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no")
        return self.suite(*tests, under=(sanitizer, *options))

    def python_tests(self, selection: str, marks: str = "not two_gpus", **variables: str) -> Any:
        """pytest fails if the selection names no test. A step that skips any has not passed."""
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
        options = ["-k", selection, "-m", marks, *["--emulate-cuda"] * self.emulated]
        lines = self.run(*pytest, HERE / "tests", *options, **variables).splitlines()
        if "skipped" in lines[-1]:
            reasons = {line.split(": ", 1)[-1] for line in lines if line.startswith("SKIPPED")}
            raise Skipped(f"{lines[-1]}: {', '.join(sorted(reasons))}")
        return lines[-1]

    def two_gpus(self) -> Any:
        if self.gpus < 2:
            raise Skipped("there is one GPU")
        return self.python_tests("not test_ray", marks="two_gpus")

    def allocator(self, setting: str) -> Any:
        """torch chooses its allocator when it starts, so each needs a process of its own."""
        selection = f"({ALLOCATOR_TESTS}) and not {COMPILED}"
        return self.python_tests(selection, PYTORCH_CUDA_ALLOC_CONF=setting)

    def tch(self) -> Any:
        """`bitmend run` must give the unguarded, undamaged answer after each kind of fault."""
        self.run(sys.executable, "-c", MAKE_INPUTS)

        def classify(*options: str) -> Any:
            model = ["--weights", "model.safetensors", "--device", self.torch_device]
            return json.loads(self.run(BITMEND, "run", "--json", *model, *options, "image.png"))

        expected = classify("--policy", "off")["images"][0]
        runs = {fault: classify("--fault", fault) for fault in ["ber=1e-6", "wipe=65536"]}
        for fault, run in runs.items():
            answer = run["images"][0]
            same = abs(answer["score"] - expected["score"]) <= 1e-4 * expected["score"]
            if not (same and answer["class"] == expected["class"] and run["repaired"] > 0):
                raise Failed(f"after {fault}: {run}, where {expected} was expected")
        return {"device": self.torch_device, "runs": runs}

    def real_photos(self) -> Any:
        if not (self.weights and self.photos):
            raise Skipped("give --weights and --photos")
        script = [sys.executable, HERE / "photos.py", self.weights.resolve(), self.photos.resolve()]
        small = ["--device=cpu", "--batch=2", "--batches=2"] if self.emulated else []
        return json.loads(self.run(*script, *small))

    def steps(self) -> dict[str, tuple[float, Callable[[], Any]]]:
        """Each with its share of the time. One that ends early leaves the rest to the next."""
        return {
            "doctor": (30, self.doctor),
            "kernel_benchmark": (30, self.kernel_benchmark),
            "python_benchmark": (40, self.python_benchmark),
            "python_tests": (70, lambda: self.python_tests(f"not {COMPILED} and not {GRAPHED}")),
            "graphed_callables": (15, lambda: self.python_tests(GRAPHED)),
            "expandable_segments": (20, lambda: self.allocator("expandable_segments:True")),
            "cuda_malloc_async": (20, lambda: self.allocator("backend:cudaMallocAsync")),
            "tch": (30, self.tch),
            "suite": (50, self.suite),
            "memcheck": (40, lambda: self.sanitize("memcheck", MEMCHECK_TESTS)),
            "racecheck": (40, lambda: self.sanitize("racecheck", RACECHECK_TESTS)),
            "two_gpus": (15, self.two_gpus),
            "compare_tch": (25, self.compare_tch),
            "compare_eager": (25, lambda: self.compare("--without=compiled")),
            "compare_graphs": (25, lambda: self.compare("--without=compiled", "--graphs")),
            # Late, since torch.compile may take minutes.
            "reduce_overhead": (60, lambda: self.python_tests(COMPILED)),
            "compare_compiled": (50, self.compare),
            "compare_compiled_graphs": (40, lambda: self.compare("--graphs")),
            "real_photos": (35, self.real_photos),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path, help="the JSON file to write")
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all steps")
    parser.add_argument("--only", nargs="+", metavar="STEP", help="run these, after `doctor`")
    parser.add_argument("--weights", type=Path, help="a trained ResNet-50, as safetensors")
    parser.add_argument("--photos", type=Path, help="a folder of photos for it to classify")
    args = parser.parse_args()
    built = {name: (HERE / name).read_text().strip() for name in ["commit", "profile"]}
    results: dict[str, Any] = {}

    with tempfile.TemporaryDirectory() as folder:
        check = Check(Path(folder), args.weights, args.photos)
        steps = check.steps()
        if unknown := set(args.only or []) - steps.keys():
            parser.error(f"no step is named {min(unknown)}; use {', '.join(steps)}")
        steps = {n: step for n, step in steps.items() if n in ["doctor", *(args.only or steps)]}
        scale = args.seconds / sum(share for share, _ in steps.values())
        check.deadline = time.monotonic()
        for name, (share, step) in steps.items():
            start = time.monotonic()
            # A step that overran takes nothing from the next.
            check.deadline = max(check.deadline, start) + share * scale
            try:
                status, detail = "passed", step()
            except Skipped as reason:
                status, detail = "skipped", str(reason)
            except Exception as error:
                status, detail = "failed", f"{type(error).__name__}: {error}"
            seconds = round(time.monotonic() - start, 1)
            results[name] = {"status": status, "seconds": seconds, "detail": detail}
            note = "" if status == "passed" else f": {detail[-1200:]}"
            print(f"{name} {status} in {seconds} s{note}", file=sys.stderr, flush=True)
            statuses = {name: result["status"] for name, result in results.items()}
            if check.gpus < 2:
                statuses.pop("two_gpus", None)
            # Only a whole run on a real device proves anything.
            needed = check.steps().keys() - ({"two_gpus"} if check.gpus < 2 else set())
            proved = not check.emulated and statuses == dict.fromkeys(needed, "passed")
            document = {"emulated": check.emulated, "proved_on_gpu": proved, **built}
            args.result.write_text(json.dumps(document | {"steps": results}, indent=2) + "\n")

    print(f"Wrote {args.result}{'; the device was EMULATED' * check.emulated}", file=sys.stderr)
    allowed = {"passed", "skipped"} if check.emulated else {"passed"}
    sys.exit(not allowed.issuperset(statuses.values()))


if __name__ == "__main__":
    main()
