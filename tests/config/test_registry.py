import inspect
import pickle

import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import unread_bindings
from episodic_trainer.config.registry import changeable_keys, configurable


@configurable
def scaled_for_test(number, factor=1, offset=0):
    if number is None:
        raise et.UsageError('No number.')
    return number * factor + offset


def test_a_binding_takes_effect_after_calls_without_one_and_ends_with_the_config():
    assert [scaled_for_test(2) for _ in range(3)] == [2] * 3
    gin.parse_config('scaled_for_test.factor = 5')
    assert (scaled_for_test(2), scaled_for_test(2, factor=3)) == (10, 6)
    gin.clear_config()
    assert scaled_for_test(2) == 2


def test_a_scoped_binding_applies_in_its_scope_alone_and_is_unread_until_then():
    gin.parse_config('outer/scaled_for_test.factor = 5')
    assert [scaled_for_test(2) for _ in range(3)] == [2] * 3
    assert unread_bindings() == ['outer/scaled_for_test.factor']
    with gin.config_scope('outer/inner'):
        assert scaled_for_test(2) == 10
    assert unread_bindings() == []


def test_the_operative_config_lists_every_default_that_a_call_has_used():
    for _ in range(2):
        gin.clear_config()
        for _ in range(2):
            scaled_for_test(2, factor=3)
        assert 'scaled_for_test.offset = 0' in gin.operative_config_str()
        assert 'factor' not in gin.operative_config_str()
        scaled_for_test(2)
        assert 'scaled_for_test.factor = 1' in gin.operative_config_str()


def test_a_required_argument_must_be_bound_on_later_calls_too():
    scaled_for_test(2, factor=3)
    with pytest.raises(RuntimeError, match='Required bindings'):
        scaled_for_test(2, factor=gin.REQUIRED)


def test_an_error_reads_the_same_on_the_first_call_and_on_later_ones():
    messages = []
    for _ in range(2):
        with pytest.raises(et.UsageError) as error:
            scaled_for_test(None)
        messages.append(str(error.value))
        scaled_for_test(1)
    assert messages[0] == messages[1]


def test_a_reference_is_the_exported_function_and_pickles_by_name():
    gin.parse_config('scaled_for_test.factor = @target_return')
    assert gin.get_bindings(scaled_for_test)['factor'] is et.target_return
    assert pickle.loads(pickle.dumps(et.target_return)) is et.target_return


def test_what_may_change_on_resume():
    names = 'n_epochs goal workers ray_address keep_checkpoints checkpoint_share progress tensorboard'
    in_sweep = {f'Run.{name}' for name in [*names.split(), 'worker_timeout', 'minutes', 'predictor_runtime']}
    in_sweep |= {'KerasNetwork.devices', 'KerasNetwork.precision', 'Run.collect_precision'}
    stopping = {f'EarlyStopping.{name}' for name in inspect.signature(et.EarlyStopping).parameters}
    assert changeable_keys(in_sweep=True) == in_sweep
    rating = {
        'Run.rating',
        *(f'SelfRating.{name}' for name in ('n_games', 'n_selves', 'agent', 'random_opening')),
    }
    assert changeable_keys() == in_sweep | stopping | rating | {
        'Run.callbacks',
        'Run.directions',
        'from_curriculum.advance_at',
    }
