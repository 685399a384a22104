import operator
import pathlib
import re

import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config import gin_internals

SOURCE = pathlib.Path(gin_internals.__file__)
INNER_NAME = re.compile(r'\bgin\.((?:config|utils)\.[\w.]+)')


@pytest.mark.parametrize('name', sorted(set(INNER_NAME.findall(SOURCE.read_text()))))
def test_gin_has_each_private_part(name):
    assert operator.attrgetter(name)(gin) is not None


def test_no_other_module_uses_a_private_part():
    files = pathlib.Path(et.__file__).parent.rglob('*.py')
    assert [file for file in files if INNER_NAME.search(file.read_text(encoding='utf-8'))] == [SOURCE]


def test_references_are_shortened():
    gin.parse_config('KerasNetwork.model_fn = @small/episodic_trainer.mlp')
    gin_internals.shorten_references()
    assert 'KerasNetwork.model_fn = @small/mlp' in gin.config_str()
