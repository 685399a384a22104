from episodic_trainer.parallel import variables

SOURCE = b"""
a, b = os.getenv('A'), os.environ.get( "B", 'x')
os.environ['SET'] = os.environ['C']
os.environ.setdefault('DEFAULT', 'x')
environ['D'] == 'x'
"""


def test_only_variables_that_are_read_and_differ_are_reported(monkeypatch):
    for name in 'ABC':
        monkeypatch.setenv(name, 'same')
    monkeypatch.delenv('D', raising=False)
    read = variables.read_by([SOURCE])
    assert list(read) == list('ABCD') and not variables.differences(read)
    monkeypatch.setenv('A', 'other')
    monkeypatch.delenv('C')
    monkeypatch.setenv('D', '')
    assert [each.split()[6] for each in variables.differences(read)] == ['A,', 'C,', 'D,']
