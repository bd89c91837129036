"""Run by `check --python` in the user's own interpreter: it must work on Python 3.7 and import nothing of ours.

It prints what a user would paste, so that `doctor`'s parsers can read it.
"""

import importlib.util

# The exit code for a wrong product. Neither Python nor a shell uses it.
WRONG_RESULT = 97


def with_torch() -> None:
    torch = importlib.import_module("torch")
    print("PyTorch version:", torch.__version__)
    print("CUDA used to build PyTorch:", torch.version.cuda)
    print("Is CUDA available:", torch.cuda.is_available(), flush=True)
    print("arch list:", " ".join(getattr(torch.cuda, "get_arch_list", list)()), flush=True)
    # The sum is one of torch's own kernels, and the product is cuBLAS's.
    matrix = torch.ones(64, 64, device="cuda") + 1
    report(float((matrix @ matrix).sum()))


def with_jax() -> None:
    jax, numpy = importlib.import_module("jax"), importlib.import_module("jax.numpy")
    matrix = jax.device_put(numpy.ones((64, 64)), jax.devices("gpu")[0]) + 1
    report(float((matrix @ matrix).sum()))


def with_tensorflow() -> None:
    tensorflow = importlib.import_module("tensorflow")
    print("Num GPUs Available:", len(tensorflow.config.list_physical_devices("GPU")), flush=True)
    tensorflow.config.set_soft_device_placement(False)
    with tensorflow.device("/GPU:0"):
        matrix = tensorflow.ones((64, 64)) + 1
        report(float(tensorflow.reduce_sum(matrix @ matrix)))


def with_cupy() -> None:
    matrix = importlib.import_module("cupy").ones((64, 64), "float32") + 1
    report(float((matrix @ matrix).sum()))


def report(total: float) -> None:
    if total != 4 * 64**3:
        raise SystemExit(WRONG_RESULT)
    print("Test PASSED")


def main() -> None:
    frameworks = (("torch", with_torch), ("jax", with_jax), ("tensorflow", with_tensorflow), ("cupy", with_cupy))
    for name, run_test in frameworks:
        if importlib.util.find_spec(name):
            run_test()
            return
    print("No PyTorch, JAX, TensorFlow or CuPy is installed there")


if __name__ == "__main__":
    main()
