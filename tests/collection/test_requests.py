import numpy as np
import pytest

from episodic_trainer.collection.requests import Answerer
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from tests.agents.doubles import FunctionNetwork


def multiplier(factor):
    heads = {'value': TensorSignature((1,)), 'policy': TensorSignature((2,))}
    signature = NetworkSignature(TensorSignature((1,)), heads, {'policy': 'legal'})
    return FunctionNetwork(signature, lambda x: {'value': factor * x, 'policy': np.tile(x, 2)})


def test_batched_and_single_requests_share_one_call():
    network = multiplier(10)
    requests = [
        Request(np.array([[1], [2]]), {'policy': np.array([[1, 0], [0, 1]])}, batched=True),
        Request(np.array([3]), {'policy': np.array([0, 1])}),
        Request(np.zeros((0, 1)), batched=True),
        Request(np.array([[4]]), batched=True),
    ]
    answers = [answer['value'].tolist() for answer in Answerer(network).answer(requests)]
    assert answers == [[[10], [20]], [30], [], [[40]]]
    ((_, masks),) = network.calls
    assert masks['policy'].tolist() == [[1, 0], [0, 1], [0, 1], [1, 1]]


def test_each_named_network_is_called_once():
    networks = {'model': multiplier(100), 'agent': multiplier(10)}
    requests = [Request([n], network=name) for n, name in enumerate(['model', None, 'model', None], 1)]
    assert [answer['value'][0] for answer in Answerer(networks).answer(requests)] == [100, 20, 300, 40]
    assert [len(network.calls) for network in networks.values()] == [1, 1]


@pytest.mark.parametrize(
    ('names', 'requests', 'message'),
    [
        (['a', 'b'], [], "none is named 'agent'"),
        (['agent', 'model'], [Request([1], network='modle')], "Did you mean 'model'"),
        (['agent'], [Request(1, batched=True)], 'needs a batch axis'),
        (['agent'], [Request([[1]], {'policy': np.ones((2, 2))}, batched=True)], 'must have 1 rows'),
        (['agent'], [Request([[1]]), Request([1])], 'one shape in all requests'),
        (['agent'], [Request([1], {'polcy': [1, 1]})], "Did you mean 'policy'"),
    ],
)
def test_mistakes_are_explained(names, requests, message):
    with pytest.raises(UsageError, match=message):
        Answerer({name: multiplier(1) for name in names}).answer(requests)
