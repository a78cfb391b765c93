import pytest

from tests.support import devices

if not devices.GPU:
    pytest.exit("run these with `make test-gpu-kernels` or `make test-gpu`", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture
def tensor_cores(monkeypatch):
    """For tests of equal bits, and of bfloat16."""
    if not devices.REAL_GPU:
        from tests.support.simulated_gpu import multiply_like_tensor_cores

        multiply_like_tensor_cores(monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def no_rows_for_drafts():
    """Rows for drafts add large decode buckets, which would take the short prompts from the mixed graphs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tokenwire_server.startup.capacity._DRAFT_STEP_TOKENS_GPU", 0)
        yield


@pytest.fixture
def fp8_card(monkeypatch):
    """For tests of FP8 tensor cores. A real card must have them."""
    if not devices.REAL_GPU:
        monkeypatch.setattr("tokenwire_server.models.gpu.has_fp8", lambda device: True)


@pytest.fixture(scope="module")
def quick_starts():
    """For a file whose tests spoil no kernel. It spares the interpreter what each start would repeat."""
    from tests.gpu.support import no_kernel_runs, remember_self_tests
    from tokenwire_server.runners.torch.graphs import StepGraphs
    from tokenwire_server.runners.torch.runner import TorchRunner
    from tokenwire_server.startup.gpu import graphs, memory

    with pytest.MonkeyPatch.context() as patch:
        remember_self_tests(patch)
        # These run a step only for its shapes or its memory.
        for owner, name in (
            (TorchRunner, "allocate"),
            (StepGraphs, "__init__"),
            (memory, "run_largest_steps"),
            (graphs, "run_largest_steps"),
        ):
            patch.setattr(owner, name, no_kernel_runs()(getattr(owner, name)))
        yield


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """The folder of a Llama of one layer, and its answer to a short prompt."""
    from tests.support.models.checkpoints import save_random
    from tests.support.models.reference import Reference

    save_random(folder := tmp_path_factory.mktemp("one_layer"), "llama", num_hidden_layers=1)
    return folder, Reference(folder).answer({"prompt": "Hi"})
