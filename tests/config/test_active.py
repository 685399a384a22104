import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import Arguments, active_config, bind, unwritable_bindings, written_values
from episodic_trainer.config.bindings import Reference
from episodic_trainer.config.scopes import scope


def test_arguments_are_what_a_call_in_the_scope_would_get():
    gin.parse_config(
        ['size = 7', 'SupervisedTrainer.batch_size = %size', 'model/SupervisedTrainer.seed = None']
    )
    bind({'model/SupervisedTrainer.target': Reference('@target_return')})
    outside = Arguments(et.SupervisedTrainer)
    with scope('model'):
        inside = Arguments(et.SupervisedTrainer)
    assert (outside.batch_size, outside.target) == (7, et.target_solved)
    assert (inside.batch_size, inside.target) == (7, et.target_return)
    assert (outside.unless_bound(seed=3), inside.unless_bound(seed=3)) == ({'seed': 3}, {})
    assert (outside.sets_any('mask', 'seed'), inside.sets_any('mask', 'seed')) == (False, True)
    assert Arguments(et.SupervisedTrainer, batch_size=2).batch_size == 2
    with pytest.raises(KeyError, match='sede'):
        inside.sets_any('sede')


def test_written_values_include_what_a_file_cannot_hold():
    gin.parse_config("episodic_trainer.mlp.output_activation = {'z': @Gaussian(), 'a': None}")
    gin.bind_parameter('mlp.activation', abs)
    values = written_values()
    assert list(values['mlp.output_activation'].items()) == [('z', Reference('@Gaussian()')), ('a', None)]
    assert values['mlp.activation'] is abs
    assert unwritable_bindings() == ['mlp.activation']


def test_a_reference_by_dynamic_registration_can_be_written(monkeypatch):
    monkeypatch.setattr(gin.config, '_IMPORTS', set())  # `clear_config` would leave the feature on.
    imports = 'from __gin__ import dynamic_registration\nimport episodic_trainer as own\n'
    et.load_config((), [imports + 'own.KerasNetwork.model_fn = @own.convnet'])
    assert unwritable_bindings() == []
    assert active_config().plain_values() == {'KerasNetwork.model_fn': '@convnet'}
