import base64
import hashlib
import html.parser
import json
import re

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.reports import axes, words
from tests.reports.report_samples import HOSTILE, lines, write_run, write_sweep

RETURN = 'eval/return_mean'


class Page(html.parser.HTMLParser):
    """A folder's report as a browser would parse it: elements with their attributes and text."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self._open = [], []
        self.feed(et.write_report(folder).read_text('utf-8'))
        assert not self._open

    def handle_starttag(self, name, attributes):
        element = dict(attributes) | {'tag': name, 'text': '', 'inside': []}
        self.elements.append(element)
        for parent in self._open:
            parent['inside'].append(element)
        if name not in ('meta', 'link'):
            self._open.append(element)

    def handle_endtag(self, name):
        assert self._open.pop()['tag'] == name

    def handle_data(self, text):
        for element in self._open:
            element['text'] += text

    def find(self, kind, within=None):
        elements = self.elements if within is None else within['inside']
        return [each for each in elements if kind in (each['tag'], *each.get('class', '').split())]

    def texts(self, kind, within=None):
        return [each['text'] for each in self.find(kind, within)]

    def card(self, title):
        [card] = [each for each in self.find('card') if self.texts('h3', each) == [title]]
        return card


def percent(element, side):
    return float(re.search(rf'{side}:([-\d.]+)%', element['style'])[1])


def reader(ticks, side):
    """Returns what a person reads off an axis at a position, going by its first and last labels."""
    ends = [ticks[0], ticks[-1]]
    return np.poly1d(np.polyfit([percent(t, side) for t in ends], [float(t['text']) for t in ends], 1))


def scored(*scores):
    return [lines(eval__return_mean=[-1, score]) for score in scores]


def said(folder):
    facts = et.report_facts(folder)
    return f'{facts["summary"]} {facts["remark"]}'.strip()


@pytest.mark.parametrize(
    ('metrics', 'config', 'expected'),
    [
        ({'eval__return_mean': [7]}, '', 'After 1 epoch, the evaluation return is 7.'),
        (
            {'eval__return_mean': [1, 9, 4]},
            'n = 8\nRun.n_epochs = %n',
            'After 3 of 8 epochs, the evaluation return is 4. Its best was 9, at epoch 2.',
        ),
        (
            {'eval__return_mean': [1, 2], 'eval__wins': [0, 0.75]},
            "Run.n_epochs = 8\nRun.goal = {'eval/wins': 0.7}",
            'After 2 epochs, the evaluation wins is 0.75, which meets the goal of 0.7.',
        ),
        (
            {'eval__return_mean': [1, 5, None, ...]},
            "Run.goal = {'eval/return_mean': 6}",
            'After 4 epochs, the evaluation return was last 5, at epoch 2, short of the goal of 6.',
        ),
        (
            {'train__loss': [3, 2, 1], 'valid__a__loss': [1, 1, 1], 'valid__loss': [4, 2, 3]},
            'not gin (',
            'After 3 epochs, the validation loss is 3. Its best was 2, at epoch 2.',
        ),
        (
            {'eval__return_mean': [1, 2, 3, 4], 'eval__regret': [1, 5, 1, 3]},
            "Run.best_metric = '-eval/regret'",
            'After 4 epochs, the evaluation regret is 3. Its best was 1, at epoch 3.',
        ),
        ({'eval__gap': [5, 1, 3]}, '', 'After 3 epochs, the evaluation gap is 3.'),
        (
            {'eval__regret': [5, 1, 3]},
            '',
            'After 3 epochs, the evaluation regret is 3. Its best was 1, at epoch 2.',
        ),
        (
            {'eval__gap': [5, 1, 3]},
            "Run.directions = {'gap': 'min'}\nRun.goal = {'eval/gap': 2}",
            'After 3 epochs, the evaluation gap is 3, short of the goal of 2. Its best was 1, at epoch 2.',
        ),
        ({'train__loss': [None], 'note': ['text']}, '', 'After 1 epoch, there is no return or loss to show.'),
        ({'train__loss': []}, 'Run.n_epochs = 8', 'No epoch has finished yet.'),
    ],
)
def test_a_runs_page_opens_with_what_was_reached(tmp_path, metrics, config, expected):
    run = write_run(tmp_path / 'run', lines(**metrics), config)
    page = Page(run)
    assert said(run) == expected
    assert expected.startswith(page.find('summary', page.find('header')[0])[0]['text'])


def test_curves_read_off_the_axes_as_the_metrics_that_were_logged(tmp_path):
    epochs = lines(
        train__actor__policy__loss=[8, 5, None, 4.5],
        valid__actor__policy__loss=[9, ..., 7, 6],
        train__critic__loss=[1, 2, 3, 4],
    )
    page = Page(write_run(tmp_path / 'run', epochs))
    card = page.card('actor/policy/loss')
    x, y = reader(page.find('x', card), 'left'), reader(page.find('y', card), 'bottom')
    drawn = {}
    for group in page.find('g', card):
        points = np.array(re.findall(r'([\d.]+) ([\d.]+)', page.find('line', group)[0]['d']), float)
        drawn[group['class']] = np.stack([x(points[:, 0]), y(100 - points[:, 1])], 1)
    labels = {li['text']: li['inside'][0]['class'].split()[1] for li in page.find('li', card)}
    np.testing.assert_allclose(drawn[labels['training4.5']], [[1, 8], [2, 5], [4, 4.5]], atol=0.01)
    np.testing.assert_allclose(drawn[labels['validation6']], [[1, 9], [3, 7], [4, 6]], atol=0.01)
    assert page.texts('figcaption', card) == ['Left out: 1 value that was not finite.']
    assert page.texts('li', page.card('critic/loss')) == ['training4']


def test_a_long_run_makes_a_small_page_that_keeps_its_spike_and_its_ends(tmp_path):
    losses = np.linspace(2, 1, 10_000)
    losses[4321] = 50
    run = write_run(tmp_path / 'run', lines(train__loss=losses.tolist()))
    curve = et.report_facts(run)['curves']['train/loss']
    assert len(curve['epoch']) <= 240 and max(curve['high']) == 50
    assert [(curve['epoch'][i], curve['value'][i]) for i in (0, -1)] == [(1, 2), (10_000, 1)]
    assert curve['value'][1] == pytest.approx(losses[1 : 1 + curve['window']].mean())
    assert et.write_report(run).stat().st_size < 60_000


def test_time_is_summed_and_buckets_are_those_of_the_last_epoch(tmp_path):
    epochs = lines(
        time__fill=[6, ...],
        time__train=[1, 2],
        time__store=[0.25, 0.75],
        time__epoch=[7.25, 2.75],
        replay__a__buckets=[2, 2],
        replay__a__bucket__gone=[5, ...],
        replay__a__bucket__True__x=[1, 10],
        replay__a__bucket__False__x=[..., 30],
        replay__b__buckets=[1, 40],
        replay__b__bucket__0=[3, ...],
    )
    config = "a/SupervisedTrainer.replay_buffer_sampling_hierarchy = ('solved', 'level')"
    run = write_run(tmp_path / 'run', epochs, config)
    facts, page = et.report_facts(run), Page(run)
    assert list(facts['seconds'].items()) == [('fill', 6), ('train', 3), ('store', 1)]
    assert page.texts('share', page.card('10.0 s in the epochs')) == ['60%', '30%', '10%']
    assert facts['buckets'] == {'a': {'True/x': 10, 'False/x': 30}}
    card = page.card('a: rows by solved/level')
    assert (page.texts('name', card), page.texts('share', card)) == (['False/x', 'True/x'], ['75%', '25%'])
    assert 'The sizes of 40 buckets' in page.card('b: buckets')['text']


@pytest.mark.parametrize(
    ('first', 'second', 'maximize', 'expected'),
    [
        (
            scored(1, 2, 3),
            scored(20, 21, 22),
            True,
            # The t value for 2 degrees of freedom is 4.303, so the margin is 4.303 / √3.
            'x=2 won, with a mean score of 21 over 3 seeds (95% interval 18.52 to 23.48). '
            'No other interval overlaps it, and the next mean is 2.',
        ),
        (scored(1, 2, 3), scored(20, 21, 22), False, 'x=1 won, … next mean is 21.'),
        (scored(1, 2, 3), scored(5, 6, 7), True, 'x=2 came first, … so the order may be luck.'),
        (scored(1, 1), scored(1, 1), True, 'x=1 came first, … It is tied with 1 other setting.'),
        (scored(1), scored(9), True, 'x=2 came first, … cannot tell a better setting from luck.'),
        (
            scored(1, 2),
            [*scored(9), ([], 'waiting', None)],
            True,
            'x=1 leads so far, … It is behind 1 setting with seeds missing.',
        ),
        (
            scored(1),
            [([], 'failed', 'No.')],
            True,
            'x=1 came first, … No other setting has a finished trial.',
        ),
        ([([], 'waiting', None)], [([], 'failed', 'No.')], True, 'No trial has finished yet. 1 of 2 failed.'),
    ],
)
def test_a_sweeps_page_claims_no_more_than_its_seeds_show(tmp_path, first, second, maximize, expected):
    sweep = write_sweep(tmp_path, [({'A.x': '1'}, first), ({'A.x': '2'}, second)], maximize=maximize)
    better = 'higher' if maximize else 'lower'
    expected += f' The score is eval/return_mean (last value; {better} is better).'
    assert re.fullmatch('.*'.join(map(re.escape, expected.split(' … '))), said(sweep))
    assert said(sweep).replace('. ', '.') in Page(sweep).find('header')[0]['text'].replace('. ', '.')


def test_the_ranking_draws_seeds_and_intervals_where_its_axis_says(tmp_path):
    page = Page(write_sweep(tmp_path, [({'A.x': '1'}, scored(1, 2, 3)), ({'A.x': '2'}, scored(20, 21, 22))]))
    head, first, second = page.find('tr')
    at = reader(page.find('x', head), 'left')
    assert page.texts('td', first)[:4] == ['1', 'x 2', '21', '18.52 to 23.48']
    assert [at(percent(each, 'left')) for each in page.find('seed', second)] == pytest.approx([1, 2, 3], 0.01)
    [interval] = page.find('range', first)
    ends = at([percent(interval, 'left'), 100 - percent(interval, 'right')])
    assert ends == pytest.approx([18.52, 23.48], abs=0.02) and interval['class'] == 'range'


def test_curves_are_of_the_seeds_that_got_so_far_and_leave_out_failed_ones(tmp_path):
    trials = [
        lines(eval__return_mean=[0, ..., 4, ..., 8], replay__bucket__a=[1, 1, 1, 1, 6]),
        lines(eval__return_mean=[10, ..., 20, 30], replay__bucket__b=[1, 1, 1, 8]),
        (lines(eval__return_mean=[1e9], replay__bucket__a=[99]), 'failed', 'It diverged.'),
    ]
    sweep = write_sweep(tmp_path, [({}, trials)])
    [setting] = et.report_facts(sweep)['settings']
    curve = setting['curves'][RETURN]
    assert curve['epoch'] == [1, 3, 4, 5] and curve['seeds'] == [2, 2, 2, 1]
    assert (curve['low'], curve['value'], curve['high']) == ([0, 4, 6, 8], [5, 12, 18, 8], [10, 20, 30, 8])
    assert setting['buckets'] == {'': {'a': 3, 'b': 4}}
    page = Page(sweep)
    paths = page.find('line', page.card('evaluation return'))
    assert [(each['class'], each['d'].count('L')) for each in paths] == [('line', 2), ('line fewer', 1)]


def test_a_band_is_one_standard_error(tmp_path):
    [setting] = et.report_facts(write_sweep(tmp_path, [({}, scored(1, 2, 4, 9))]))['settings']
    curve, error = setting['curves'][RETURN], np.std([1, 2, 4, 9], ddof=1) / 2
    assert curve['low'] + curve['high'] == pytest.approx([-1, 4 - error, -1, 4 + error])


def test_a_large_sweep_ranks_every_setting_and_lists_each_cause_once(tmp_path):
    def trials(index):
        good = lines(eval__return_mean=[0, index], train__loss=[2, 1], time__train=[1, 2])
        return [good, ([], 'failed', f'Cause {index % 3 > 0}') if index < 12 else good]

    sweep = write_sweep(tmp_path, [({'A.x': str(index)}, trials(index)) for index in range(100)])
    facts, page = et.report_facts(sweep), Page(sweep)
    assert page.texts('mean')[1:] == [str(index) for index in reversed(range(100))]
    assert facts['trials'] == {'finished': 188, 'failed': 12} and facts['seconds'] == {'train': 3 * 188}
    assert [len(page.find('g', page.card(name))) for name in ('evaluation return', 'training loss')] == [
        100,
        6,
    ]
    failures = [(page.texts('pre', card), len(page.find('li', card))) for card in page.find('failure')]
    assert failures == [(['Cause True'], 8), (['Cause False'], 4)]
    assert 'trials/s3/seed-1' in page.texts('code', page.find('failure')[1])


def test_users_text_stays_text_and_the_page_asks_for_nothing(tmp_path):
    def folders(root, text):
        metrics = {f'train/{text}/loss': 1, f'replay/bucket/{text}': 2, f'time/{text}': 3, f'eval/{text}': 4}
        epochs = [{'epoch': 1, 'replay/buckets': 1} | metrics]
        settings = [({text: text}, [epochs, (epochs, 'failed', text)])]
        name = text.replace('/', '')
        yield write_run(root / f'run{name}', epochs, f'x = {text}')
        yield write_sweep(root / f'sweep{name}', settings, f'eval/{text}', config=f'x = {text}')

    for hostile, plain in zip(folders(tmp_path, HOSTILE), folders(tmp_path, 'plain'), strict=True):
        page = Page(hostile)
        assert [(e['tag'], *e) for e in page.elements] == [(e['tag'], *e) for e in Page(plain).elements]
        assert page.texts('config') == [f'x = {HOSTILE}\n'] and page.texts('name') == [HOSTILE] * 2
        assert all(json.loads(plot['data-chart'])['series'] for plot in page.find('plot'))
        links = {each[key] for each in page.elements for key in ('href', 'src') if key in each}
        assert links <= {'data:,', '#failed-trials'} and not re.search(r'url\(|@import', *page.texts('style'))
        [script], policy = page.texts('script'), page.find('meta')[1]['content']
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        assert policy.startswith("default-src 'none';") and policy.endswith(f"script-src 'sha256-{digest}'")


def test_control_characters_are_spelt_out(tmp_path):
    page = Page(write_run(tmp_path / 'run', [{'epoch': 1, 'a\u202e\0\ud800é': 1}]))
    assert page.texts('h3') == ['a\\u202e\\x00\\ud800é']


@hypothesis.given(st.lists(st.floats() | st.none() | st.booleans(), min_size=1, max_size=4))
def test_any_values_make_strict_json_and_stay_inside_the_plot(tmp_path_factory, values):
    run = write_run(tmp_path_factory.mktemp('any') / 'run', lines(train__loss=values, time__train=values))
    assert json.loads(json.dumps(et.report_facts(run), allow_nan=False))['epochs'] == len(values)
    for path in Page(run).find('path'):
        assert all(0 <= float(each) <= 100 for each in re.split('[MLHhZ ]+', path['d']) if each)


@hypothesis.given(st.floats(-1e15, 1e15), st.floats(-1e15, 1e15), st.booleans())
def test_an_axis_holds_its_values_and_its_labels_are_true(a, b, may_be_log):
    axis = axes.value_axis([a, b], may_be_log=may_be_log)
    assert all(-0.01 <= axis.percent(each) <= 100.01 for each in (a, b, *axis.ticks))
    assert 2 <= len(axis.ticks) <= 7
    for tick, label in axis.ticks.items():
        written = label.translate({ord(','): '', ord('k'): 'e3', ord('M'): 'e6', ord('B'): 'e9'})
        assert float(written) == pytest.approx(tick, rel=1e-9, abs=0)


def test_durations_round_into_the_next_unit():
    assert [words.duration(each) for each in (0.0123, 0.9996, 59.96, 3599.6, 90_000)] == [
        '12 ms',
        '1.0 s',
        '1 min 0 s',
        '1 h 0 min',
        '25 h 0 min',
    ]


def test_a_macro_that_names_another_is_followed(tmp_path):
    config = 'Run.n_epochs = %length\nlength = %long\nlong = 7\n'
    run = write_run(tmp_path / 'run', lines(train__loss=[1.0]), config)
    assert et.report_facts(run)['planned_epochs'] == 7
