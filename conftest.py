import gc
import importlib
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from matplotlib.figure import Figure

from flowkit_examples import pretrained
from flowkit_examples.errors import InputError
from flowkit_examples.training import pictures

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# By default the collector takes up to a twelfth of the tests' time, on the libraries' objects.
gc.set_threshold(20_000)
if hasattr(os, "fork"):  # A child that frees its parent's FFmpeg objects waits for their threads.
    os.register_at_fork(after_in_child=gc.freeze)
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

try:
    importlib.import_module("flowkit.spatial._cpab.fused")
except ImportError:  # Triton is missing.
    collect_ignore_glob = ["*/fused*.py", "*/build_for_hopper.py", "*/test_triton.py"]


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["FLOWKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which the repository does not hold."""
    folder = os.environ.get("FLOWKIT_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the public data sets: set FLOWKIT_DATA to their folder")
    return Path(folder)


@pytest.fixture(autouse=True)
def new_folder(request, doctest_namespace):
    """Where an example may write a run."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace["folder"] = request.getfixturevalue("tmp_path")


@pytest.fixture(autouse=True, scope="session")
def stored_runs(doctest_namespace):
    """The tiny run folders that examples open."""
    for path in (Path(__file__).parent / "tests" / "stored_runs").glob("*-1"):
        doctest_namespace[path.name.removesuffix("-1") + "_run"] = path


@pytest.fixture(autouse=True, scope="session")
def plot_history():
    """The real plot of a run's curves. Other tests get a blank, since it is most of a brief run."""
    real = pictures.plot_history
    pictures.plot_history = lambda history: Figure(figsize=(1, 1))
    return real


@pytest.fixture(scope="session")
def dino():
    try:
        return pretrained.dino()
    except InputError as error:
        pytest.skip(f"needs DINOv2: {error}")
