import itertools

import gin
import gymnasium as gym
import numpy as np
import pytest

from episodic_trainer.agents.baselines import RandomAgent
from episodic_trainer.agents.policy import PolicyAgent
from episodic_trainer.agents.search.puct import PUCTAgent
from episodic_trainer.collection import rollout
from episodic_trainer.collection.play import iter_episodes, play, summarize
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Request
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from tests.agents.doubles import Counter, FunctionNetwork, constant_network


def value_is_first_input(input_size, n_actions):
    heads = {'value': TensorSignature((1,)), 'policy': TensorSignature((n_actions,))}
    return FunctionNetwork(
        NetworkSignature(TensorSignature((input_size,)), heads, {'policy': 'legal'}),
        lambda x: {'value': x[:, :1], 'policy': np.full((len(x), n_actions), 1 / n_actions)},
    )


class Scripted:
    def __init__(self, act):
        self.act = act


def test_a_reset_is_never_a_transition_and_reused_buffers_are_copied():
    buffer = np.zeros(1)

    def act(situation):
        buffer[:] = situation.observation
        return 2, {'seen': buffer, 'nested': {'seen': buffer}}

    for episode in play(lambda: Counter(2), Scripted(act), n_episodes=3, n_envs=1):
        steps = episode.transition_batch
        assert (steps.observation.tolist(), steps.next_observation.tolist()) == ([[0], [1]], [[1], [2]])
        assert steps.observation.dtype == np.float32
        assert steps.agent_info['seen'].tolist() == steps.agent_info['nested']['seen'].tolist() == [[0], [1]]
        assert (steps.reward.tolist(), steps.action.tolist()) == ([1, 2], [2, 2])
        assert (episode.terminated, episode.final_agent_info, episode.action_space_size) == (True, None, 3)


@pytest.mark.parametrize('agent', [PolicyAgent(), PUCTAgent(n_simulations=4, temperature=1)])
def test_episodes_depend_only_on_seed_and_index(agent):
    def steps(**options):
        episodes = play('CartPole-v1', agent, value_is_first_input(4, 2), **{'n_episodes': 6, **options})
        return [episode.transition_batch for episode in episodes]

    alone = steps(n_envs=1)
    assert len({each.observation[0, 0] for each in alone + steps(seed=1)}) == 12
    np.testing.assert_equal(steps(n_envs=4), alone)
    np.testing.assert_equal(steps(n_episodes=2), alone[:2])
    endless = iter_episodes('CartPole-v1', agent, value_is_first_input(4, 2), n_envs=5)
    np.testing.assert_equal([episode.transition_batch for episode in itertools.islice(endless, 6)], alone)


def test_requests_share_a_call_and_each_gets_its_own_answer():
    lengths, network, seen = iter([4, 1, 2]), value_is_first_input(1, 3), []
    episodes = play(
        lambda: Counter(next(lengths)),
        PolicyAgent(),
        network,
        n_episodes=4,
        n_envs=3,
        observers=[seen.append],
    )
    assert [inputs[:, 0].tolist() for inputs, _ in network.calls] == [[0, 0, 0], [1, 1, 0], [2], [3]]
    values = [episode.transition_batch.agent_info['value'].tolist() for episode in episodes]
    assert values == [[0, 1, 2, 3], [0], [0, 1], [0]]
    assert seen == episodes


def test_a_request_without_a_mask_gets_the_neutral_one():
    masks, network = iter([None, {'policy': np.array([0, 1, 0])}]), value_is_first_input(1, 3)

    def act(situation):
        yield Request(situation.observation, next(masks))
        return 0, {}

    play(lambda: Counter(1), Scripted(act), network, n_episodes=2)
    assert network.calls[0][1]['policy'].tolist() == [[1, 1, 1], [0, 1, 0]]


@pytest.mark.parametrize(
    ('env_fn', 'max_steps'), [(lambda: gym.wrappers.TimeLimit(Counter(), 2), None), (Counter, 2)]
)
def test_a_truncated_episode_keeps_the_value_of_its_final_observation(env_fn, max_steps):
    (episode,) = play(env_fn, PolicyAgent(), value_is_first_input(1, 3), max_steps=max_steps)
    assert (len(episode), episode.truncated, episode.final_agent_info['value']) == (2, True, 2)


def test_termination_wins_over_a_time_limit_on_the_same_step():
    (episode,) = play(lambda: gym.wrappers.TimeLimit(Counter(2), 2), RandomAgent())
    assert (episode.terminated, episode.truncated) == (True, False)


def test_an_endless_environment_is_cut_off_with_a_warning(monkeypatch):
    monkeypatch.setattr(rollout, 'STEP_LIMIT', 50)
    with pytest.warns(UserWarning, match='no time limit'):
        assert len(play(lambda: Counter(-1), RandomAgent())[0]) == 50
    assert len(play(lambda: Counter(-1), RandomAgent(), max_steps=60)[0]) == 60


@pytest.mark.parametrize(
    ('info', 'threshold', 'solved'),
    [
        (lambda time: {}, None, None),
        (lambda time: {}, 6, True),
        (lambda time: {}, 6.5, False),
        (lambda time: {'solved': time < 3}, 0, False),
        (lambda time: {'is_success': np.float32(time == 3)}, None, True),
    ],
)
def test_solved_comes_from_the_last_info_and_then_the_threshold(info, threshold, solved):
    assert play(lambda: Counter(info=info), RandomAgent(), solved_threshold=threshold)[0].solved is solved


def test_the_player_who_moves_is_recorded():
    (episode,) = play(lambda: Counter(info=lambda time: {'player': time % 2}), RandomAgent())
    assert episode.transition_batch.agent_info['player'].tolist() == [0, 1, 0]


def test_nested_observations_and_actions_are_stacked_by_leaf():
    def env_fn():
        space = gym.spaces.Dict(z=Counter.observation_space, a=gym.spaces.Tuple([gym.spaces.Discrete(9)]))
        env = Counter(2, gym.spaces.Tuple([gym.spaces.Discrete(2), gym.spaces.MultiBinary(3)]))
        return gym.wrappers.TransformObservation(env, lambda x: {'a': [int(x[0]) + 5], 'z': x}, space)

    (episode,) = play(env_fn, RandomAgent())
    np.testing.assert_equal(episode.observations(), {'z': [[0], [1], [2]], 'a': ([5, 6, 7],)})
    assert [leaf.shape for leaf in episode.transition_batch.action] == [(2,), (2, 3)]


def test_environments_are_closed_at_the_end_after_an_error_and_when_left_early():
    envs = []

    def env_fn():
        envs.append(Counter())
        return envs[-1]

    play(env_fn, PolicyAgent(), constant_network([0, 0, 1]), n_episodes=2)
    with pytest.raises(UsageError):
        play(env_fn, PolicyAgent(), constant_network([0, 0, np.nan]), n_episodes=2)
    endless = iter_episodes(env_fn, PolicyAgent(), constant_network([0, 0, 1]), n_envs=2)
    next(endless)
    assert [env.closed for env in envs] == [True] * 4 + [False] * 2
    endless.close()
    assert all(env.closed for env in envs)


def test_it_is_configurable_from_gin():
    gin.parse_config(
        """
        play.env_fn = @make_env
        play.agent = @PUCTAgent()
        make_env.id = 'episodic_trainer/Recall-v0'
        make_env.kwargs = {'delay': 2}
        PUCTAgent.n_simulations = 1e1
        """
    )
    assert len(play()[0]) == 3


def yields(request):
    yield request
    return 0, {}


SHARED = Counter()


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'env_fn': lambda: gym.make_vec('CartPole-v1', 2)}, 'vector environment'),
        ({'env_fn': SHARED}, 'without parentheses'),
        ({'env_fn': lambda: SHARED, 'n_episodes': 2}, 'same environment twice'),
        ({'env_fn': lambda: None}, 'must return a Gymnasium environment'),
        ({'agent': PolicyAgent}, 'with parentheses'),
        ({'agent': Scripted(lambda _: 0)}, r'must return \(action, agent_info\)'),
        ({'agent': Scripted(lambda s: (0, {str(s.observation): 1}))}, 'same keys'),
        ({'agent': Scripted(lambda s: yields(s.observation))}, 'only Request'),
        ({'agent': Scripted(lambda s: yields(Request(0))), 'predictor': None}, 'no predictor'),
        ({'n_envs': 0}, 'n_envs'),
        ({'n_episodes': None}, 'n_episodes'),
    ],
)
def test_mistakes_are_explained(options, message):
    with pytest.raises(UsageError, match=message):
        play(
            **{'env_fn': Counter, 'agent': PolicyAgent(), 'predictor': constant_network([0, 0, 1]), **options}
        )


def test_summarize():
    episodes = [
        Episode.from_arrays([0], [0], [1], solved=False),
        Episode.from_arrays([0, 0], [0, 0], [2, 3], solved=True),
    ]
    assert summarize(iter(episodes)) == {
        'return_mean': 3,
        'return_std': 2,
        'return_min': 1,
        'return_max': 5,
        'length_mean': 1.5,
        'solved_rate': 0.5,
        'n_episodes': 2,
    }
    episodes[0].solved = None
    assert 'solved_rate' not in summarize(episodes)
    with pytest.raises(UsageError, match='no episodes'):
        summarize([])
