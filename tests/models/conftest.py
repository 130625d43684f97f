import pytest
import transformers

from tests.support.families import FAMILIES
from tests.support.needs import lacking

QUICK = {"qwen3_5_moe"}


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
def family(request):
    if not (family := FAMILIES[request.param]).available:
        lacking(f"transformers {transformers.__version__} has no {family.architecture}")
    return family


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    return family.save(tmp_path_factory.mktemp("checkpoint"))
