import numpy as np
import pytest

from episodic_trainer.formats.read import read_episodes

pytestmark = pytest.mark.filterwarnings('error')


def save(path, name, extra):
    """Saves random episodes, with a column that `extra` computes from T+1 positions and T rewards."""
    rng, parts = np.random.default_rng(0), []
    for index, length in enumerate((7, 12, 9)):
        x, rewards = rng.normal(size=length + 1), rng.normal(size=length)
        columns = np.broadcast_arrays(index, x[:-1], extra(x, rewards), 0, rewards)
        parts.append(np.stack(columns, axis=1).round(4))
    names, rows = ['episode', 'obs_x', name, 'action', 'reward'], np.concatenate(parts)
    if path.suffix == '.npz':
        np.savez(path, **dict(zip(names, rows.T, strict=True)))
    else:
        np.savetxt(path, rows, '%.4f', ',', header=','.join(names), comments='')
    return path


def to_go(discount):
    return lambda _, rewards: [
        sum(r * discount**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))
    ]


@pytest.mark.parametrize('file', ['a.csv', 'a.npz'])
@pytest.mark.parametrize(
    ('name', 'extra', 'message'),
    [
        ('obs_q', lambda x, _: x[1:], "the next row's 'obs_x'.*leaks the next state"),
        ('obs_q', lambda _, rewards: rewards, "the step's own reward"),
        ('obs_q', lambda _, rewards: rewards.sum(), "the episode's return"),
        ('obs_q', to_go(1), 'the return from that step on'),
        ('obs_q', to_go(0.9), 'the return from that step on'),
        ('obs_future_price', lambda x, _: x[1:] ** 2, 'by its name is known only after the action'),
    ],
)
def test_a_column_that_foretells_is_named_until_the_user_lists_it(tmp_path, file, name, extra, message):
    path = save(tmp_path / file, name, extra)
    with pytest.warns(match=f"'{name}'.*{message}"):
        assert len(list(read_episodes(path))) == 3
    assert len(list(read_episodes(path, columns={'observation': ['obs_x', name]}))) == 3


@pytest.mark.parametrize(
    ('name', 'extra'),
    [
        ('obs_prev_x', lambda x, _: np.append(0, x[:-2])),
        ('obs_last_reward', lambda _, rewards: np.append(0, rewards[:-1])),
        ('obs_goal', lambda x, _: 1000 * x[0]),
        ('obs_distance', lambda _, rewards: 50 - np.cumsum(rewards) + rewards),
        ('obs_clock', lambda _, rewards: np.arange(len(rewards))),
    ],
)
def test_what_the_agent_could_know_raises_no_alarm(tmp_path, name, extra):
    assert len(list(read_episodes(save(tmp_path / 'a.csv', name, extra)))) == 3


def test_a_previous_state_puts_the_state_in_doubt(tmp_path):
    (tmp_path / 'a.csv').write_text('prev_state,action,reward,state,done\n1,0,0,2,1\n')
    with pytest.warns(match="'state' is read as what the agent saw.*'prev_state'"):
        list(read_episodes(tmp_path))
    (episode,) = read_episodes(tmp_path, columns={'observation': 'prev_state', 'next_observation': 'state'})
    assert episode.observations().tolist() == [1, 2]
