"""Generated datasets and samplers, against torch's loader and against unbroken runs."""

import random
from itertools import islice

import pytest
import torch

import forms
from fastloader import DataLoader
from helpers import Calls, assert_same, noise, seed_all, stored

ALL = forms.PLAIN + forms.KEEPS_ITS_ORDER + [forms.Counting, forms.Placeless]
# torch's BatchSampler calls iter() on these for each batch, so it never ends or it raises.
BREAK_TORCH = (forms.Rewinding, forms.NextOnly, forms.Wrapping)


class Program:
    """One use of a loader, chosen by its number."""

    def __init__(self, number, *, resumed=False):
        pick = random.Random(number).choice
        self.role = ["sampler", "batch_sampler", "stream"][number % 3]
        self.form = ALL[number // 3 % len(ALL)]
        self.n, self.size = pick([0, 1, 6, 7, 12, 12, 139]), pick([None, 1, 2, 2, 3])
        self.drop_last = pick([False, False, True]) and self.size is not None
        self.workers = pick([0, 0, 0, 0, 1, 2])
        self.persistent = pick([False, True]) and self.workers > 0
        self.has_len, self.seed = pick([False, True]), pick([None, 5])
        stores_order = self.form in forms.KEEPS_ITS_ORDER
        self.source = pick(forms.SOURCES + ["hidden"] * 3 * stores_order)
        if self.role == "stream":
            if self.form is forms.Indexed or (resumed and self.form is forms.Placeless):
                self.form = forms.Lazy
            if resumed and not stores_order:  # a stream that is read again has to repeat itself
                self.source = pick(forms.SOURCES[:4] if self.seed else ["fixed"])
            if resumed and self.form is forms.Counting:  # a stream's state must hold its shuffle
                self.source = "fixed"

    def __repr__(self):
        return repr(vars(self))

    def make(self, kind=DataLoader, entropy=0, *, noisy=False, form=None, **options):
        seed_all(entropy)
        form, arguments = form or self.form, (self.n, self.source, entropy)
        options = {"num_workers": self.workers, "persistent_workers": self.persistent} | options
        dataset = Calls(self.n, (lambda i: (i, *noise())) if noisy else int)
        if self.role == "batch_sampler":
            size = self.size or 4
            form = forms.of_batches(form, size)
            form = forms.sized(form, -(-self.n // size)) if self.has_len else form
            return kind(dataset, batch_sampler=form(*arguments), **options)
        options |= {"batch_size": self.size, "drop_last": self.drop_last}
        if self.role == "stream":
            return kind(forms.as_stream(form)(*arguments), **options)
        form = forms.sized(form, self.n) if self.has_len else form
        return kind(dataset, sampler=form(*arguments), **options)


def one_pass(loader):
    """A loop, as `list` would ask for the length; and one that ends."""
    iterator, batches = iter(loader), []
    while (batch := next(iterator, None)) is not None:
        batches.append(batch)
        assert len(batches) < 500
    return batches


@pytest.mark.parametrize("number", range(144))
@pytest.mark.slow
def test_batches_and_draws_equal_torchs(number):
    program, twin = Program(number), None
    if program.role == "sampler" and program.size and issubclass(program.form, BREAK_TORCH):
        works = program.drop_last and not issubclass(program.form, forms.NextOnly)
        twin = None if works else forms.Lazy
    if program.role != "stream" and program.form is forms.Wrapping and program.workers:
        twin = forms.Lazy  # torch would read on past its end
    loader = program.make(torch.utils.data.DataLoader, noisy=True, form=twin)
    want = [one_pass(loader), one_pass(loader), noise()]
    loader = program.make(noisy=True)
    assert_same([one_pass(loader), one_pass(loader), noise()], want)


@pytest.mark.parametrize("number", range(36))
def test_with_a_seed_every_form_gives_a_generators_batches(number):
    program = Program(number)
    if issubclass(program.form, forms.Rewinding) and program.role == "sampler":
        program.drop_last = False  # torch's repeated iter() draws again
    workers = program.workers if program.role == "stream" else 0
    plain = program.make(noisy=True, form=forms.Lazy, seed=1, num_workers=workers)
    loader = program.make(noisy=True, seed=1)
    if program.role == "stream":  # iter() and the first batch are seeded apart
        want, got = ([torch.as_tensor(b).view(-1) for b in one_pass(x)] for x in (plain, loader))
        assert [len(batch) for batch in got] == [len(batch) for batch in want]
        if not program.drop_last:
            assert sorted(i for b in got for i in b) == sorted(i for b in want for i in b)
    else:
        assert_same([one_pass(loader), one_pass(loader)], [one_pass(plain), one_pass(plain)])


@pytest.mark.parametrize("number", [*range(144), 213, 564, 600])
@pytest.mark.slow
def test_a_restarted_program_finishes_its_epoch_and_has_a_whole_next_one(number):
    program = Program(number, resumed=True)
    options = {"seed": program.seed, "noisy": program.seed is not None}
    exact = program.source != "hidden" and program.seed is not None
    exact &= program.role != "stream" or program.source in forms.SOURCES[:4]
    loader, epochs, states = program.make(**options), [], []
    for epoch in range(3):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch)
            states.append((epoch, len(epochs[-1]), stored(loader.state_dict())))
        states.append((epoch + 1, 0, stored(loader.state_dict())))
    states = [state for state in states if state[0] < 2]
    count = min(len(states), 2 if program.workers else 12)
    for epoch, at, state in random.Random(number).sample(states, count):
        if at == len(epochs[epoch]) and at:
            epoch, at = epoch + 1, 0
        again = program.make(entropy=77, **options)
        again.load_state_dict(state)
        assert_same(stored(again.state_dict())["streams"], state["streams"])
        if program.seed is not None and state["epoch"] < epoch:
            again.set_epoch(state["epoch"])
            assert one_pass(again) == []
        rest, following = one_pass(again), one_pass(again)
        begun = at >= (program.workers if program.role == "stream" else 0) and at > 0
        if begun or exact:
            assert_same(rest, epochs[epoch][at:])
        assert len(rest) == len(epochs[epoch]) - at
        assert len(following) == len(epochs[0])
        if exact and epoch < 2:
            assert_same(following, epochs[epoch + 1])


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("form", [forms.Slices, forms.Groups])
def test_a_batch_may_be_an_iterator(form, workers, seed):
    source = "fixed" if workers and seed is None else "own numpy"  # there iter() is called twice

    def make():
        sampler = form(12, source)
        return DataLoader(range(12), batch_sampler=sampler, num_workers=workers, seed=seed)

    want = one_pass(torch.utils.data.DataLoader(range(12), batch_sampler=form(12, source)))
    first, second = make(), make()
    head = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert_same(head + one_pass(second), want)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_error_takes_its_turn_and_loses_no_batch(workers, seed):
    class Faulty(forms.Rewinding):
        def __next__(self):
            return 1 // (super().__next__() != 5) and self.at - 1

    iterator = iter(DataLoader(range(8), None, sampler=Faulty(8), num_workers=workers, seed=seed))
    assert list(islice(iterator, 5)) == [0, 1, 2, 3, 4]
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert one_pass(iterator) == [6, 7]
