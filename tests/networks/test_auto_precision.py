"""`precision`. Few processors have bfloat16, so the tests set that fact, and the gain that it must show."""

import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks import auto_precision

SIGNATURE = et.NetworkSignature(et.TensorSignature((3,)), et.TensorSignature((4,)), 'legal')
MODEL = functools.partial(et.mlp, hidden_sizes=(8,), dropout=0.2, output_activation='softmax')
RNG = np.random.default_rng(0)
BATCHES = [
    (RNG.normal(size=(8, 3)), np.eye(4)[RNG.integers(3, size=8)], [[1, 1, 1, 0]] * 8) for _ in range(3)
]


def network_with(**options):
    metrics = [keras.metrics.RootMeanSquaredError()]
    return et.KerasNetwork(SIGNATURE, model_fn=MODEL, metrics=metrics, seed=0, jit_compile=False, **options)


def trained(network):
    metrics = network.train(lambda: BATCHES, 3)
    return metrics, network.n_steps, [each.tolist() for each in network.params]


@pytest.mark.parametrize(('gain', 'precision'), [(0, 'bfloat16'), (1e9, 'float32')])
def test_auto_trains_and_resumes_as_if_its_choice_had_been_given(gain, precision, monkeypatch):
    monkeypatch.setattr(auto_precision, 'has_bfloat16', lambda device: True)
    monkeypatch.setattr(auto_precision, '_SECONDS', 0)
    monkeypatch.setattr(auto_precision, '_LEAST_GAIN', gain)
    auto, given = network_with(precision='auto'), network_with(precision=precision)
    assert trained(auto) == trained(given)
    assert auto.dtype_policy == given.dtype_policy

    monkeypatch.setattr(auto_precision, '_LEAST_GAIN', 1e9 - gain)  # Timing again would choose the other.
    resumed = network_with(precision='auto')
    resumed.set_state(auto.get_state())
    assert trained(resumed) == trained(given)
    assert auto.clone().dtype_policy == given.dtype_policy


def test_auto_costs_nothing_without_bfloat16(monkeypatch):
    assert auto_precision.has_bfloat16('GPU:0')
    monkeypatch.setattr(auto_precision, 'has_bfloat16', lambda device: False)
    network = network_with(precision='auto')
    trained(network)
    assert (network.dtype_policy, network.n_compilations) == ('float32', 1)


def test_the_processor_is_asked_what_linux_is():
    try:
        flags = set(open('/proc/cpuinfo').read().split())  # noqa: SIM115
    except OSError:
        pytest.skip('There is no /proc/cpuinfo.')
    assert auto_precision.has_bfloat16('CPU:0') == bool(flags & {'avx512_bf16', 'amx_bf16', 'bf16'})


def test_auto_gives_way_to_a_policy_and_other_precisions_do_not():
    assert network_with(precision='auto', dtype_policy='mixed_float16').dtype_policy == 'mixed_float16'
    with pytest.raises(et.UsageError, match='Give only one'):
        network_with(precision='float32', dtype_policy='mixed_float16')
    with pytest.raises(et.UsageError, match="Did you mean 'bfloat16'"):
        network_with(precision='bflaot16')
